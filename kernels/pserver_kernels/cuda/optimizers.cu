// Sum, projection, scale and update in one pass over the rows. The formulas are those of cpu/optimizers.py.

enum Rule { SGD, MOMENTUM, ADAGRAD, ROWWISE_ADAGRAD, ADAM, FTRL, ROWWISE_ADAM, ROWWISE_ADAM_WITHOUT_MOMENTUM };

template <class T> INLINE Real<T> largest() {
    if constexpr (sizeof(T) == 4) return {0x1.fffffep127f};
    else return {0x1.fffffffffffffp1023};
}

template <class T> struct Coefficients {
    Real<T> scale, keep, rate, eps, beta1, beta2, rest1, rest2, l1, twice_l2, format_1;
};

// Where the gradient rows of an update are. An address is odd if its row is complex. If `matrix` is not 0,
// slot i has one row, row i of that matrix. Otherwise its rows are at addresses[bounds[i]:bounds[i + 1]].
template <class T> struct Gradient {
    i64 matrix;
    const i64 *bounds, *addresses;
    i64 width;

    template <int N> static INLINE Reals<T, N> projected(i64 address, i64 element) {
        const T* start = reinterpret_cast<const T*>(address & ~i64(1));
        if (address & 1) return load_real_parts<N>(start + 2 * element);
        return load<N>(start + element);
    }

    template <int N> INLINE Reals<T, N> sum(i64 i, i64 column) const {
        if (matrix) return projected<N>(matrix, i * width + column);
        Reals<T, N> total = empty_sum<T, N>();
        for (i64 k = bounds[i]; k < bounds[i + 1]; ++k) total += projected<N>(addresses[k], column);
        return total;
    }
};

template <class T> INLINE Real<T> ftrl_divisor(const Coefficients<T>& c, Real<T> n) {
    return n.root() / c.rate + c.twice_l2;
}

// The weight that FTRL's state stands for at this rate.
template <class T> INLINE Real<T> ftrl_weight(const Coefficients<T>& c, Real<T> n, Real<T> z) {
    return z.magnitude() <= c.l1 ? Real<T>{0} : (c.l1.with_sign_of(z) - z) / ftrl_divisor(c, n);
}

// A `z` that stands for `p`. The stored one does not after a new rate, an assign or a decay.
template <class T> INLINE Real<T> ftrl_matching_z(const Coefficients<T>& c, Real<T> p, Real<T> n, Real<T> z) {
    const Real<T> zero = {0};
    if (z.magnitude() <= zero) return zero - p * (n.root() / c.rate);
    if ((ftrl_weight(c, n, z) - p).magnitude() <= zero) return z;
    if (p.magnitude() <= zero) return c.l1.with_sign_of(z);
    return zero - (p * ftrl_divisor(c, n) + c.l1.with_sign_of(p));
}

// One element: `p` has been decayed and `g` scaled. `a` and `b` are its state, of which the last may be the row's.
template <int RULE, class T>
INLINE void apply(const Coefficients<T>& c, Real<T>& p, Real<T>& a, Real<T>& b, Real<T> g) {
    if constexpr (RULE == SGD) {
        p = p - c.rate * g;
    } else if constexpr (RULE == MOMENTUM) {
        a = c.beta1 * a + g;
        p = p - c.rate * a;
    } else if constexpr (RULE == ADAGRAD || RULE == ROWWISE_ADAGRAD || RULE == ROWWISE_ADAM_WITHOUT_MOMENTUM) {
        if constexpr (RULE == ADAGRAD) a = a + g * g;
        p = p - c.rate * g / (a.root() + c.eps);
    } else if constexpr (RULE == ADAM || RULE == ROWWISE_ADAM) {
        a = c.beta1 * a + c.rest1 * g;
        if constexpr (RULE == ADAM) b = c.beta2 * b + c.rest2 * (g * g);
        p = p - c.rate * a / (b.root() + c.eps);
    } else {
        static_assert(RULE == FTRL, "this rule has no formula");
        const Real<T> zero = {0}, most = largest<T>(), sum = a + g * g, grown = sum <= most ? sum : most;
        const bool format_1 = !(c.format_1 <= zero);
        if (!format_1) b = ftrl_matching_z(c, p, a, b);
        b = b + (g - p * (grown.root() - a.root()) / c.rate);
        a = grown;
        if (format_1) {
            p = ftrl_divisor(c, a) <= zero ? zero : ftrl_weight(c, a, b);
        } else if (!(a <= zero) && b.magnitude() <= most) {
            p = ftrl_weight(c, a, b);
        } else {
            b = zero;
        }
    }
}

// `seeds` has a u32 for each slot, and is read only if the values are 16 bits wide.
template <class T, int N, int RULE, class S>
__global__ void update(
    const i64* value_blocks, const i64* state_blocks, i64 shift, i64 state_pitch, const i64* slots, i64 count,
    i64 width, i64 matrix, const i64* bounds, const i64* addresses, i64 brain, const void* seeds, T scale,
    T keep, T rate, T eps, T beta1, T beta2, T rest1, T rest2, T l1, T twice_l2, T format_1) {
    // The parts of the state that are as wide as the row. One number for the whole row may follow them.
    constexpr int STATES =
        RULE == ADAM || RULE == FTRL ? 2 : RULE == MOMENTUM || RULE == ADAGRAD || RULE == ROWWISE_ADAM ? 1 : 0;
    constexpr bool ROWWISE =
        RULE == ROWWISE_ADAGRAD || RULE == ROWWISE_ADAM || RULE == ROWWISE_ADAM_WITHOUT_MOMENTUM;
    const Coefficients<T> c = {{scale}, {keep},  {rate}, {eps},      {beta1},   {beta2},
                               {rest1}, {rest2}, {l1},   {twice_l2}, {format_1}};
    const Gradient<T> gradient = {matrix, bounds, addresses, width};
    EACH_ROW(i, count) {
        const i64 slot = slots[i];
        if (slot < 0) continue;
        S* row = locate<S>(value_blocks, shift, width, slot);
        T* state = locate<T>(state_blocks, shift, state_pitch, slot);
        const u32 seed = sizeof(S) == 2 ? static_cast<const u32*>(seeds)[i] : 0;
        EACH_COLUMN(column, width, N) {
            Pack<S, N>* stored = reinterpret_cast<Pack<S, N>*>(row + column);
            Reals<T, N> p = widened_pack<T, N>(*stored, brain), a = {}, b = {};
            if constexpr (STATES > 0) a = load<N>(state + column);
            if constexpr (STATES > 1) b = load<N>(state + width + column);
            const Reals<T, N> g = gradient.template sum<N>(i, column);
#pragma unroll
            for (int k = 0; k < N; ++k) {
                if constexpr (ROWWISE) (STATES ? b : a).at[k] = {state[STATES * width]};
                p.at[k] = p.at[k] * c.keep;
                apply<RULE>(c, p.at[k], a.at[k], b.at[k], g.at[k] * c.scale);
            }
            *stored = rounded_pack<S, N>(p, brain, u32(column), seed);
            if constexpr (STATES > 0) store<N>(state + column, a);
            if constexpr (STATES > 1) store<N>(state + width + column, b);
        }
    }
}

// RowwiseAdagrad's state, before `update`. One thread takes a whole row: its squares are added in order.
template <class T, int N>
__global__ void add_mean_squares(
    const i64* state_blocks, i64 shift, i64 state_pitch, const i64* slots, i64 count, i64 width, i64 matrix,
    const i64* bounds, const i64* addresses, T scale) {
    const Gradient<T> gradient = {matrix, bounds, addresses, width};
    EACH_ROW(i, count) {
        if (slots[i] < 0) continue;
        Real<T> squares = {0};
        for (i64 column = 0; column < width; column += N) {
            const Reals<T, N> g = gradient.template sum<N>(i, column);
#pragma unroll
            for (int k = 0; k < N; ++k) {
                const Real<T> scaled = g.at[k] * Real<T>{scale};
                squares = squares + scaled * scaled;
            }
        }
        T* state = locate<T>(state_blocks, shift, state_pitch, slots[i]);
        *state = (Real<T>{*state} + squares / Real<T>{T(width)}).value;
    }
}

// RowwiseAdam's `v`, at `v_column` of the state, before `update`. One thread takes a whole row. Column c is added
// to the sum number c % 8, and those are added in pairs.
template <class T, int N>
__global__ void average_mean_squares(
    const i64* state_blocks, i64 shift, i64 state_pitch, const i64* slots, i64 count, i64 width, i64 matrix,
    const i64* bounds, const i64* addresses, i64 v_column, T scale, T beta2, T rest2) {
    const Gradient<T> gradient = {matrix, bounds, addresses, width};
    EACH_ROW(i, count) {
        if (slots[i] < 0) continue;
        Real<T> s[8] = {};
        for (i64 start = 0; start < width; start += 8) {
#pragma unroll
            for (int first = 0; first < 8; first += N) {
                if (start + first >= width) continue;
                const Reals<T, N> g = gradient.template sum<N>(i, start + first);
#pragma unroll
                for (int k = 0; k < N; ++k) {
                    const Real<T> scaled = g.at[k] * Real<T>{scale};
                    s[first + k] = s[first + k] + scaled * scaled;
                }
            }
        }
        const Real<T> squares = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
        T* v = locate<T>(state_blocks, shift, state_pitch, slots[i]) + v_column;
        const Real<T> next = Real<T>{beta2} * Real<T>{*v} + Real<T>{rest2} * (squares / Real<T>{T(width)});
        *v = (next <= largest<T>() ? next : largest<T>()).value;
    }
}
