// Kernels on flat arrays of any size.

template <int N> struct Count {
    static constexpr int value = N;
};

// Call visit(i, Count<N>()) for each whole pack, which starts at element i, and with Count<1> for the tail.
template <int N, class Visit> INLINE void each_pack(i64 size, Visit visit) {
    EACH_ROW(pack, size / N) visit(pack * N, Count<N>());
    EACH_ROW(rest, size % N) visit(size - 1 - rest, Count<1>());
}

// The sum, left to right, of the first `terms` of a, b, c and d. `out` may be `a`.
template <class T, int N>
__global__ void add(const T* a, const T* b, const T* c, const T* d, T* out, i64 terms, i64 size) {
    each_pack<N>(size, [=](i64 i, auto count) {
        constexpr int n = decltype(count)::value;
        Reals<T, n> total = load<n>(a + i);
        if (terms > 1) total += load<n>(b + i);
        if (terms > 2) total += load<n>(c + i);
        if (terms > 3) total += load<n>(d + i);
        store<n>(out + i, total);
    });
}

template <class T, int N> __global__ void real_part(const T* pairs, T* out, i64 size) {
    each_pack<N>(size, [=](i64 i, auto count) {
        constexpr int n = decltype(count)::value;
        store<n>(out + i, load_real_parts<n>(pairs + 2 * i));
    });
}

// Raise pairs of `bins` to the largest magnitudes at even and at odd places: a complex array's real and
// imaginary parts. Without their signs, floats order like their bits, with NaN last. Threads share many
// bins, not one, so that their atomics do not queue.
template <class Bits, int N> __global__ void peak(const Bits* values, i64 size, Bits* bins, i64 pairs) {
    Bits even = 0, odd = 0;
    each_pack<N>(size, [&](i64 i, auto count) {
        constexpr int n = decltype(count)::value;
        const Pack<Bits, n> pack = *reinterpret_cast<const Pack<Bits, n>*>(values + i);
#pragma unroll
        for (int k = 0; k < n; ++k) {
            const Bits magnitude = pack.at[k] & (~Bits(0) >> 1);
            const bool is_odd = (i + k) & 1;
            even = !is_odd && magnitude > even ? magnitude : even;
            odd = is_odd && magnitude > odd ? magnitude : odd;
        }
    });
    Bits* pair = bins + 2 * (first_row() % pairs);
    if (even > pair[0]) atomicMax(pair, even);
    if (odd > pair[1]) atomicMax(pair + 1, odd);
}
