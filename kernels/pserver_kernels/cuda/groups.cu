// Grouping ids by section or by value, and summing each id's rows. `order` is a stable sort, and a run is a
// stretch of it that holds one id.

// The last section whose start is not above the id. Both are read as unsigned.
__global__ void find_sections(const i64* ids, i64 count, const i64* starts, i64 sections, int* found) {
    EACH_ROW(i, count) {
        i64 section = 0;
        for (i64 span = sections; span > 1; span -= span / 2)
            if (u64(starts[section + span / 2]) <= u64(ids[i])) section += span / 2;
        found[i] = int(section);
    }
}

// How many ids lie in each section or an earlier one.
__global__ void end_sections(const int* found, const i64* order, i64 count, i64 sections, i64* ends) {
    EACH_ROW(section, sections) {
        i64 low = 0, high = count;
        while (low < high) {
            const i64 middle = low + (high - low) / 2;
            if (found[order[middle]] <= section)
                low = middle + 1;
            else
                high = middle;
        }
        ends[section] = low;
    }
}

// 1 where a run other than the first begins. The running sum of that numbers the runs.
__global__ void mark_runs(const i64* ids, const i64* order, i64 count, i64* marks) {
    EACH_ROW(i, count) marks[i] = i > 0 && ids[order[i]] != ids[order[i - 1]];
}

// Run r holds distinct[r] and spans order[bounds[r]:bounds[r + 1]]. ids[i] belongs to run inverse[i].
__global__ void list_runs(
    const i64* ids, const i64* order, const i64* run_at, i64 count, i64* distinct, i64* bounds,
    i64* inverse) {
    EACH_ROW(i, count) {
        const i64 run = run_at[i];
        inverse[order[i]] = run;
        if (i == 0 || run != run_at[i - 1]) {
            distinct[run] = ids[order[i]];
            bounds[run] = i;
        }
        if (i == count - 1) bounds[run + 1] = count;
    }
}

// The additions must follow one another, but the loads need not: DEPTH of them are in flight at once.
template <int N, int DEPTH, class T>
INLINE Reals<T, N> sum_run(const T* column, i64 width, const i64* order, i64 begin, i64 end) {
    Reals<T, N> total = empty_sum<T, N>();
    for (; begin + DEPTH <= end; begin += DEPTH) {
        Reals<T, N> terms[DEPTH];
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) terms[k] = load<N>(column + order[begin + k] * width);
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) total += terms[k];
    }
    for (; begin < end; ++begin) total += load<N>(column + order[begin] * width);
    return total;
}

// Runs shorter than `hot`. Leaving the others out means that no thread here waits long for a neighbour.
template <class T, int N>
__global__ void sum_short_runs(
    const T* values, i64 width, const i64* order, const i64* bounds, i64 runs, i64 hot, T* sums) {
    EACH_ROW(run, runs) {
        const i64 begin = bounds[run], end = bounds[run + 1];
        if (end - begin >= hot) continue;
        EACH_COLUMN(c, width, N)
            store<N>(sums + run * width + c, sum_run<N, 4>(values + c, width, order, begin, end));
    }
}

// The other runs, with a thread for each column. Each covers a multiple of `hot` in `order`, and the threads
// of the first such multiple take it. The launch bounds grant the registers that so many loads in flight need.
template <class T>
__global__ void __launch_bounds__(256, 1) sum_hot_runs(
    const T* values, i64 width, const i64* order, const i64* bounds, const i64* run_at, i64 count, i64 hot,
    T* sums) {
    EACH_ROW(probe, (count + hot - 1) / hot) {
        const i64 run = run_at[probe * hot], begin = bounds[run], end = bounds[run + 1];
        if (end - begin < hot || probe * hot - begin >= hot) continue;
        EACH_COLUMN(c, width, 1)
            store<1>(sums + run * width + c, sum_run<1, 64>(values + c, width, order, begin, end));
    }
}
