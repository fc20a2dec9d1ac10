// Enough of CUDA to compile the kernels as C++ and run a grid one thread at a time.

#include <cmath>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#define __global__ static
#define __device__
#define __launch_bounds__(...)
#define __forceinline__ inline

using std::copysign, std::fabs, std::sqrt;

struct Dimensions {
    unsigned x, y;
};
static Dimensions threadIdx, blockIdx, blockDim, gridDim;

template <class T> void atomicMax(T* place, T value) {
    if (value > *place) *place = value;
}

template <class To, class From> To same_bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }

namespace shim {

// A parameter as NumPy would name it: "i8", or "*f4" for a pointer, or "*" for a pointer to anything.
template <class T> std::string describe() {
    if constexpr (std::is_pointer_v<T>)
        return "*" + describe<std::remove_const_t<std::remove_pointer_t<T>>>();
    else if constexpr (std::is_void_v<T>)
        return "";
    else
        return (std::is_floating_point_v<T> ? "f"
                : std::is_signed_v<T>       ? "i"
                                            : "u") +
               std::to_string(sizeof(T));
}

template <class... Parameters> const char* signature(void (*)(Parameters...)) {
    static const std::string text = ((describe<Parameters>() + " ") + ...);
    return text.c_str();
}

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), const long long* arguments, std::index_sequence<I...>) {
    kernel(same_bits<Parameters>(arguments[I])...);
}

// Each argument is in the low bytes of a word. Threads run last to first, the order least likely to hide a
// kernel that depends on one.
template <class... Parameters>
void launch(
    void (*kernel)(Parameters...), unsigned blocks, unsigned x, unsigned y, const long long* arguments) {
    gridDim = {blocks, 1};
    blockDim = {x, y};
    for (blockIdx.x = blocks; blockIdx.x-- > 0;)
        for (threadIdx.y = y; threadIdx.y-- > 0;)
            for (threadIdx.x = x; threadIdx.x-- > 0;)
                call(kernel, arguments, std::index_sequence_for<Parameters...>());
}

}  // namespace shim

#define EXPORT(number, ...)                                                                            \
    extern "C" const char* signature_##number() { return shim::signature(__VA_ARGS__); }               \
    extern "C" void launch_##number(unsigned blocks, unsigned x, unsigned y, const long long* words) { \
        shim::launch(__VA_ARGS__, blocks, x, y, words);                                                \
    }
