// A row's first values, version 1: the operations of cpu/first_values.py, in the same order.

enum Distribution { ZEROS, NORMAL, UNIFORM };

INLINE u64 mix(u64 x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

// x times a polynomial in x * x, by Horner's rule.
template <class... Terms> INLINE double series(double x, double sum, Terms... terms) {
    const double square = x * x;
    ((sum = sum * square + terms), ...);
    return x * sum;
}

// 32 bits as a number strictly between 0 and 1.
INLINE double unit(u32 bits) { return (double(bits) + 0.5) * 0x1p-32; }

// Box and Muller's transform of the two halves of `bits`.
INLINE double normal(u64 bits) {
    const i64 raw = __double_as_longlong(unit(u32(bits >> 32)));
    const i64 exponent = (raw - 0x3FE6A09E667F3BCDll) >> 52;
    const double mantissa = __longlong_as_double(raw - exponent * (i64(1) << 52));
    const double inverse_tanh = series(
        (mantissa - 1.0) / (mantissa + 1.0), 1.0 / 15, 1.0 / 13, 1.0 / 11, 1.0 / 9, 1.0 / 7, 1.0 / 5, 1.0 / 3,
        1.0);
    const double logarithm = double(exponent) * 0.6931471805599453 + 2.0 * inverse_tanh;
    const double sine = series(
        (unit(u32(bits)) - 0.5) * 3.141592653589793, -1.0 / 1307674368000.0, 1.0 / 6227020800.0,
        -1.0 / 39916800.0, 1.0 / 362880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0);
    return sqrt(-2.0 * logarithm) * sine;
}

// Calls put(column, value) with each value as it is stored.
template <class T, class S, class Put>
INLINE void draw_row(
    Put put, i64 width, i64 id, i64 distribution, i64 key, double offset, double spread, bool brain) {
    const u64 seed = mix(mix(u64(id)) ^ u64(key));
    EACH_COLUMN(c, width, 1) {
        const u64 bits = mix(seed + u64(c + 1) * 0x9E3779B97F4A7C15ull);
        const double draw = distribution == NORMAL ? normal(bits) : double(bits >> 11) * 0x1p-53;
        put(c, narrowed<S>(distribution == ZEROS ? T(0) : exact::rounded<T>(offset + spread * draw), brain));
    }
}

// Fill the rows of `out` that gather skipped.
template <class T, class S>
__global__ void draw_unseen(
    const i64* slots, const i64* ids, i64 count, i64 width, i64 distribution, i64 key, double offset,
    double spread, i64 brain, T* out) {
    EACH_ROW(i, count) {
        const auto put = [=](i64 c, S value) { out[i * width + c] = widened<T>(value, brain); };
        if (slots[i] < 0) draw_row<T, S>(put, width, ids[i], distribution, key, offset, spread, brain);
    }
}

template <class T, class S>
__global__ void initialize(
    const i64* value_blocks, const i64* state_blocks, i64 shift, const i64* slots, const i64* ids, i64 count,
    i64 width, i64 distribution, i64 key, double offset, double spread, i64 brain, i64 state_pitch,
    i64 accumulator_width, T accumulator) {
    EACH_ROW(i, count) {
        S* row = locate<S>(value_blocks, shift, width, slots[i]);
        const auto put = [=](i64 c, S value) { row[c] = value; };
        draw_row<T, S>(put, width, ids[i], distribution, key, offset, spread, brain);
        T* state = locate<T>(state_blocks, shift, state_pitch, slots[i]);
        EACH_COLUMN(c, state_pitch, 1) state[c] = c < accumulator_width ? accumulator : T(0);
    }
}
