// Enough of CUDA to compile the kernels as C++ and run a grid one thread at a time.

#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>

#define __global__ static
#define __device__
#define __shared__ static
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

template <class T> T atomicAdd(T* place, T value) { return std::exchange(*place, *place + value); }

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

// A thread with a stack of its own, so that it can stop at a barrier.
struct Fiber {
    ucontext_t context;
    bool has_ended;
    alignas(16) char stack[1 << 15];
};
static Fiber fibers[1024], *running;
static ucontext_t scheduler;
static std::function<void()> body;

static void start(Fiber& fiber) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    fiber.has_ended = false;
    makecontext(&fiber.context, +[] { body(), running->has_ended = true; }, 0);
}

// Run a thread to its next barrier or its end, and say whether it has ended.
static bool resume(unsigned thread) {
    threadIdx = {thread % blockDim.x, thread / blockDim.x};
    running = &fibers[thread];
    swapcontext(&scheduler, &running->context);
    return std::exchange(running, nullptr)->has_ended;
}

// Threads run last to first, the order least likely to hide a kernel that depends on one. All must meet the same
// barriers, so if the last meets none, the others need no fibers.
static void run_block() {
    const unsigned last = blockDim.x * blockDim.y - 1;
    start(fibers[last]);
    bool has_ended = resume(last);
    for (unsigned thread = last; thread-- > 0;) {
        threadIdx = {thread % blockDim.x, thread / blockDim.x};
        has_ended ? body() : start(fibers[thread]);
    }
    if (has_ended) return;
    while (true) {
        for (unsigned thread = last; thread-- > 0;)
            if (resume(thread) != has_ended) __builtin_trap();
        if (has_ended) return;
        has_ended = resume(last);
    }
}

// Each argument is in the low bytes of a word.
template <class... Parameters>
void launch(
    void (*kernel)(Parameters...), unsigned blocks, unsigned x, unsigned y, const long long* arguments) {
    gridDim = {blocks, 1};
    blockDim = {x, y};
    body = [=] { call(kernel, arguments, std::index_sequence_for<Parameters...>()); };
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block();
}

}  // namespace shim

static void __syncthreads() {
    if (!shim::running) __builtin_trap();
    swapcontext(&shim::running->context, &shim::scheduler);
}

#define EXPORT(number, ...)                                                                            \
    extern "C" const char* signature_##number() { return shim::signature(__VA_ARGS__); }               \
    extern "C" void launch_##number(unsigned blocks, unsigned x, unsigned y, const long long* words) { \
        shim::launch(__VA_ARGS__, blocks, x, y, words);                                                \
    }
