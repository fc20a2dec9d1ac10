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
template <int N, class T>
INLINE Reals<T, N> add_rows(Reals<T, N> total, const T* column, i64 width, const i64* order, i64 begin, i64 end) {
    constexpr int DEPTH = 4;
    for (; begin + DEPTH <= end; begin += DEPTH) {
        Reals<T, N> terms[DEPTH];
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) terms[k] = load<N>(column + order[begin + k] * width);
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) total += terms[k];
    }
#pragma unroll 1
    for (; begin < end; ++begin) total += load<N>(column + order[begin] * width);
    return total;
}

// Sums the runs that are shorter than `hot`, so that no thread waits long for a neighbour. It lists the others in
// `hot_runs`, in any order, after their count, and `sum_hot_runs` overwrites their sums.
// Most runs have one row, so a thread loads several runs' first at once.
template <class T, int N>
__global__ void sum_short_runs(
    const T* values, i64 width, const i64* order, const i64* bounds, u64* hot_runs, T* sums, i64 runs, i64 hot) {
    EACH_ROW(group, (runs + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE) {
        const i64 first = group * ROWS_AT_ONCE;
        i64 edges[ROWS_AT_ONCE + 1], rows[ROWS_AT_ONCE];
#pragma unroll
        for (int k = 0; k <= ROWS_AT_ONCE; ++k) edges[k] = bounds[first + k < runs ? first + k : runs];
#pragma unroll
        for (int k = 0; k < ROWS_AT_ONCE; ++k) rows[k] = first + k < runs ? order[edges[k]] : 0;
        EACH_COLUMN(c, width, N) {
            Reals<T, N> totals[ROWS_AT_ONCE];
#pragma unroll
            for (int k = 0; k < ROWS_AT_ONCE; ++k) totals[k] = load<N>(values + rows[k] * width + c);
#pragma unroll
            for (int k = 0; k < ROWS_AT_ONCE; ++k)
                if (edges[k + 1] - edges[k] < hot)
                    totals[k] = add_rows(totals[k], values + c, width, order, edges[k] + 1, edges[k + 1]);
            // With `store`, NVRTC 12 splits the first of these into four narrow stores.
#pragma unroll
            for (int k = 0; k < ROWS_AT_ONCE; ++k)
                if (first + k < runs) reinterpret_cast<Reals<T, N>*>(sums + c)[(first + k) * (width / N)] = totals[k];
        }
#pragma unroll
        for (int k = 0; k < ROWS_AT_ONCE; ++k)
            if (threadIdx.x == 0 && edges[k + 1] - edges[k] >= hot)
                hot_runs[1 + atomicAdd(hot_runs, u64(1))] = first + k;
    }
}

// BLOCK must equal THREADS in device.py.
constexpr int BLOCK = 256, WARP = 32, HOT_COLUMNS = 8;

// A block of BLOCK threads sums HOT_COLUMNS columns of one hot run, a tile of rows at a time. Its first warp adds one
// tile in order, while all the others load the next. So hundreds of loads are in flight for each column.
template <class T>
__global__ void __launch_bounds__(BLOCK) sum_hot_runs(
    const T* values, i64 width, const i64* order, const i64* bounds, const u64* hot_runs, T* sums) {
    constexpr int LOADERS = (BLOCK - WARP) / HOT_COLUMNS, LOADS = 64 / sizeof(T), TILE = LOADERS * LOADS;
    __shared__ T tiles[2][TILE][HOT_COLUMNS];
    const int lane = threadIdx.x % HOT_COLUMNS, loader = int(threadIdx.x / HOT_COLUMNS) - WARP / HOT_COLUMNS;
    const i64 stripes = (width + HOT_COLUMNS - 1) / HOT_COLUMNS;
    EACH_ROW(job, i64(hot_runs[0]) * stripes) {
        const i64 run = hot_runs[1 + job / stripes], column = job % stripes * HOT_COLUMNS + lane;
        const i64 begin = bounds[run], end = bounds[run + 1];
        Real<T> total = {T(-0.0)};
        int side = 0;
        for (i64 at = begin; at < end + TILE; at += TILE, side ^= 1) {
            if (loader >= 0) {
                T terms[LOADS];
#pragma unroll
                for (int k = 0; k < LOADS; ++k) {
                    const i64 place = at + k * LOADERS + loader;
                    terms[k] = place < end && column < width ? values[order[place] * width + column] : T(-0.0);
                }
#pragma unroll
                for (int k = 0; k < LOADS; ++k) tiles[side][k * LOADERS + loader][lane] = terms[k];
            } else if (at > begin) {
#pragma unroll 32
                for (int k = 0; k < TILE; ++k) total = total + Real<T>{tiles[side ^ 1][k][lane]};
            }
            __syncthreads();
        }
        if (threadIdx.x < HOT_COLUMNS && column < width) sums[run * width + column] = total.value;
    }
}
