// float16 and bfloat16, held as u16: the formulas of cpu/halves.py, cpu/rounding.py and cpu/stored.py.
// A kernel's type S is that of the stored values: T itself, or u16, and then `brain` is true for bfloat16.

INLINE u32 at_most(u32 x, u32 limit) { return x < limit ? x : limit; }

INLINE float widened_half(u32 half, bool brain) {
    if (brain) return __uint_as_float(half << 16);
    const u32 x = (half & 0x7FFF) << 13;
    const u32 tiny = __float_as_uint(exact::subtract(__uint_as_float(x + 0x38800000), 0x1p-14f));
    const u32 wide = x < 0x0F800000 ? x + 0x38000000 : x | 0x7F800000;
    return __uint_as_float((x < 0x00800000 ? tiny : wide) | (half & 0x8000) << 16);
}

template <class T, class S> INLINE T widened(S stored, bool brain) {
    if constexpr (sizeof(S) == 2) return exact::extended<T>(widened_half(stored, brain));
    else return stored;
}

// ---- To the nearest, ties to even ----

// The bits of a float32 that rounds to the same half: the last one is set where some were lost.
INLINE u32 rounded_to_odd(float x) { return __float_as_uint(x); }
INLINE u32 rounded_to_odd(double x) {
    const float single = exact::rounded<float>(x);
    const double back = exact::extended<double>(single);
    return (__float_as_uint(single) - u32(fabs(back) > fabs(x))) | u32(back != x);
}

INLINE u32 nearest_half(u32 bits, bool brain) {
    const u32 x = bits & 0x7FFFFFFF;
    if (brain) return x > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    // Adding 0.5 makes the hardware round a subnormal half into the low bits.
    const u32 tiny = __float_as_uint(exact::add(__uint_as_float(x), 0.5f)) - 0x3F000000;
    const u32 normal = (x + 0xC8000FFF + (x >> 13 & 1)) >> 13;
    const u32 huge = x > 0x7F800000 ? 0x7E00 : 0x7C00;
    return (x >= 0x47800000 ? huge : x < 0x38800000 ? tiny : normal) | (bits >> 16 & 0x8000);
}

template <class S, class T> INLINE S narrowed(T x, bool brain) {
    if constexpr (sizeof(S) == 2) return S(nearest_half(rounded_to_odd(x), brain));
    else return x;
}

// ---- To either neighbour, version 1 ----

INLINE u32 random_16_bits(u32 column, u32 seed) {
    u32 x = seed + column * 0x9E3779B9u;
    x = (x ^ x >> 16) * 0x7FEB352Du;
    return (x ^ x >> 15) * 0x846CA68Bu >> 16;
}

INLINE u32 either_half(u32 bits, u32 random, bool brain) {
    const u32 size = bits & 0x7FFFFFFF, sign = bits >> 16 & 0x8000;
    if (size > 0x7F800000) return brain ? 0x7FC0 : 0x7E00;
    if (brain) return (at_most(size, 0x7F7F0000) + random) >> 16 | sign;
    const u32 normal = (at_most(size, 0x477FE000) + 0xC8000000 + (random >> 3)) >> 13;
    // Below 2^-14 the halves are evenly spaced, 2^-24 apart. This is the whole part of the number times 2^40.
    const u32 fixed = ((size & 0x7FFFFF) | 0x800000) << 2 >> at_most(112 - (size >> 23), 31);
    return (size < 0x38800000 ? (fixed + random) >> 16 : normal) | sign;
}

template <class S, class T> INLINE S rounded_at_random(T x, bool brain, u32 column, u32 seed) {
    if constexpr (sizeof(S) == 2) {
        float single;
        if constexpr (sizeof(T) == 8) single = exact::rounded<float>(x);
        else single = x;
        return S(either_half(__float_as_uint(single), random_16_bits(column, seed), brain));
    } else {
        return x;
    }
}

// ---- Packs ----

template <class T, int N, class S> INLINE Reals<T, N> widened_pack(Pack<S, N> stored, bool brain) {
    Reals<T, N> values;
#pragma unroll
    for (int k = 0; k < N; ++k) values.at[k] = {widened<T>(stored.at[k], brain)};
    return values;
}

// `column` is that of the first value.
template <class S, int N, class T>
INLINE Pack<S, N> rounded_pack(Reals<T, N> values, bool brain, u32 column, u32 seed) {
    Pack<S, N> stored;
#pragma unroll
    for (int k = 0; k < N; ++k) stored.at[k] = rounded_at_random<S>(values.at[k].value, brain, column + k, seed);
    return stored;
}
