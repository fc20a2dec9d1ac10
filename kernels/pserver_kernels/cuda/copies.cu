// Moving rows of any dtype. A row is `width` words of type W, and a thread moves N words at a time.

struct Unchanged {
    template <class P> INLINE P operator()(P words) const { return words; }
};

// out[i] = the row at source_of(index[i]), with each pack converted, except where index[i] is negative.
template <class W, int N, class Source, class Out, class Convert = Unchanged>
INLINE void copy_rows(Source source_of, const i64* index, i64 count, i64 width, Out* out, Convert convert = {}) {
    using Converted = decltype(convert(Pack<W, N>{}));
    const i64 packs = width / N;
    EACH_ROW(group, (count + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE) {
        const i64 first = group * ROWS_AT_ONCE;
        i64 chosen[ROWS_AT_ONCE];
        const W* sources[ROWS_AT_ONCE];
#pragma unroll
        for (int k = 0; k < ROWS_AT_ONCE; ++k) chosen[k] = first + k < count ? index[first + k] : -1;
#pragma unroll
        for (int k = 0; k < ROWS_AT_ONCE; ++k) sources[k] = chosen[k] < 0 ? nullptr : source_of(chosen[k]);
        EACH_COLUMN(c, packs, 1) {
            Pack<W, N> words[ROWS_AT_ONCE];
#pragma unroll
            for (int k = 0; k < ROWS_AT_ONCE; ++k)
                if (sources[k]) words[k] = reinterpret_cast<const Pack<W, N>*>(sources[k])[c];
#pragma unroll
            for (int k = 0; k < ROWS_AT_ONCE; ++k)
                if (sources[k]) reinterpret_cast<Converted*>(out)[(first + k) * packs + c] = convert(words[k]);
        }
    }
}

template <class W, int N>
__global__ void take(const void* values, const i64* index, i64 count, i64 width, void* out) {
    const auto source_of = [=](i64 row) { return static_cast<const W*>(values) + row * width; };
    copy_rows<W, N>(source_of, index, count, width, static_cast<W*>(out));
}

template <class T, int N>
__global__ void gather(const i64* blocks, i64 shift, i64 pitch, const i64* slots, i64 count, i64 width, T* out) {
    const auto source_of = [=](i64 slot) { return locate<const T>(blocks, shift, pitch, slot); };
    copy_rows<T, N>(source_of, slots, count, width, out);
}

template <class T, int N>
__global__ void gather_widened(
    const i64* blocks, i64 shift, const i64* slots, i64 count, i64 width, i64 brain, T* out) {
    const auto source_of = [=](i64 slot) { return locate<const u16>(blocks, shift, width, slot); };
    const auto widen = [=](Pack<u16, N> halves) { return widened_pack<T, N>(halves, brain); };
    copy_rows<u16, N>(source_of, slots, count, width, out, widen);
}

template <class T, int N>
__global__ void scatter(
    const i64* blocks, i64 shift, i64 pitch, const i64* slots, i64 count, i64 width, const T* rows) {
    EACH_ROW(i, count) {
        T* target = locate<T>(blocks, shift, pitch, slots[i]);
        EACH_COLUMN(c, width, N) store<N>(target + c, load<N>(rows + i * width + c));
    }
}
