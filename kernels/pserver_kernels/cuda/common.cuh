// What every kernel file starts with. No kernel uses a floating-point atomic, so a result never depends on the
// order in which threads run.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;

#define INLINE __device__ __forceinline__

// ---- Arithmetic that rounds as the CPU does ----

// CuPy appends -ftz=true to every compilation, which would flush float32 subnormals to zero. Instructions
// written in PTX escape that. Doubles are never flushed, and -fmad=false keeps their operations apart.
namespace exact {
template <class T> INLINE T add(T a, T b) { return a + b; }
template <class T> INLINE T subtract(T a, T b) { return a - b; }
template <class T> INLINE T multiply(T a, T b) { return a * b; }
template <class T> INLINE T divide(T a, T b) { return a / b; }
template <class T> INLINE T root(T a) { return sqrt(a); }
template <class T> INLINE T magnitude(T a) { return fabs(a); }
template <class T> INLINE bool at_most(T a, T b) { return a <= b; }
template <class T> INLINE T rounded(double a) { return a; }
template <class T> INLINE T extended(float a) { return a; }

#ifdef __CUDA_ARCH__
#define UNARY(name, instruction)                        \
    template <> INLINE float name(float a) {            \
        float r;                                        \
        asm(instruction " %0, %1;" : "=f"(r) : "f"(a)); \
        return r;                                       \
    }
#define BINARY(name, instruction)                                   \
    template <> INLINE float name(float a, float b) {               \
        float r;                                                    \
        asm(instruction " %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); \
        return r;                                                   \
    }
BINARY(add, "add.rn.f32")
BINARY(subtract, "sub.rn.f32")
BINARY(multiply, "mul.rn.f32")
BINARY(divide, "div.rn.f32")
UNARY(root, "sqrt.rn.f32")
UNARY(magnitude, "abs.f32")
template <> INLINE bool at_most(float a, float b) {
    u32 r;
    asm("{ .reg .pred p; setp.le.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }" : "=r"(r) : "f"(a), "f"(b));
    return r != 0;
}
template <> INLINE float rounded<float>(double a) {
    float r;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(r) : "d"(a));
    return r;
}
template <> INLINE double extended<double>(float a) {
    double r;
    asm("cvt.f64.f32 %0, %1;" : "=d"(r) : "f"(a));
    return r;
}
#endif
}  // namespace exact

// A float or a double with no operations but the exact ones.
template <class T> struct Real {
    T value;
    INLINE Real operator+(Real other) const { return {exact::add(value, other.value)}; }
    INLINE Real operator-(Real other) const { return {exact::subtract(value, other.value)}; }
    INLINE Real operator*(Real other) const { return {exact::multiply(value, other.value)}; }
    INLINE Real operator/(Real other) const { return {exact::divide(value, other.value)}; }
    INLINE bool operator<=(Real other) const { return exact::at_most(value, other.value); }
    INLINE Real root() const { return {exact::root(value)}; }
    INLINE Real magnitude() const { return {exact::magnitude(value)}; }
    INLINE Real with_sign_of(Real other) const { return {T(copysign(value, other.value))}; }
};

// ---- Memory ----

// N neighbours that move in one instruction. The launch code picks N = 1 where 16 bytes would be unaligned.
template <class T, int N> struct alignas(sizeof(T) * N) Pack {
    T at[N];
};
template <class T, int N> using Reals = Pack<Real<T>, N>;

template <int N, class T> INLINE Reals<T, N> load(const T* source) {
    return *reinterpret_cast<const Reals<T, N>*>(source);
}

template <int N, class T> INLINE void store(T* target, Reals<T, N> values) {
    *reinterpret_cast<Reals<T, N>*>(target) = values;
}

// The real parts of N complex numbers.
template <int N, class T> INLINE Reals<T, N> load_real_parts(const T* source) {
    const Reals<T, N> halves[2] = {load<N>(source), load<N>(source + (N > 1 ? N : 0))};
    Reals<T, N> parts;
#pragma unroll
    for (int k = 0; k < N; ++k) parts.at[k] = halves[2 * k / N].at[2 * k % N];
    return parts;
}

// Where sums start: -0 + x is x for every x, which +0 + -0 is not.
template <class T, int N> INLINE Reals<T, N> empty_sum() {
    Reals<T, N> total;
#pragma unroll
    for (int k = 0; k < N; ++k) total.at[k] = {T(-0.0)};
    return total;
}

template <class T, int N> INLINE void operator+=(Reals<T, N>& total, Reals<T, N> term) {
#pragma unroll
    for (int k = 0; k < N; ++k) total.at[k] = total.at[k] + term.at[k];
}

// Slot s is row s % 2^shift of block s / 2^shift, and `blocks` holds each block's address.
// Rows start `pitch` elements apart.
template <class T> INLINE T* locate(const i64* blocks, i64 shift, i64 pitch, i64 slot) {
    return reinterpret_cast<T*>(blocks[slot >> shift]) + (slot & ((i64(1) << shift) - 1)) * pitch;
}

// ---- The grid ----

// A thread that only moves rows has this many in flight, so that the wait for one overlaps the wait for the others.
constexpr int ROWS_AT_ONCE = 4;

// A block's x runs along a row and its y across rows. A kernel on flat arrays has one thread a "row".
INLINE i64 first_row() { return i64(blockIdx.x) * blockDim.y + threadIdx.y; }
INLINE i64 row_stride() { return i64(gridDim.x) * blockDim.y; }

#define EACH_ROW(i, count) for (i64 i = first_row(); i < (count); i += row_stride())
#define EACH_COLUMN(c, width, N) for (i64 c = i64(threadIdx.x) * (N); c < (width); c += i64(blockDim.x) * (N))
