// Products of narrow matrices. MKL uses AVX-512 on Intel's processors alone, and oneDNN generates
// code for each new number of rows, which every batch of graphs has.
#include "common.h"

struct Matrices {
    float* data;
    Int batch, row, column;  // strides
};

namespace {

constexpr int DEPTH = 128;                    // A panel of this many rows stays in the first cache.
constexpr int CACHED = 1 << 17;               // floats
constexpr int PANEL = LANES == 8 ? 2 : 4;     // vectors; AVX2 has half as many registers

struct Tile {
    const float *a, *addend, *bias;  // The last two are optional.
    float* out;
    Int a_row, a_column, addend_row, out_row, depth, columns;
    float beta;
};

// ROWS × VECTORS sums stay in registers.
template <int ROWS, int VECTORS>
inline void multiply_tile(const Tile& t, const Vector* panel, Int first) {
    Vector sums[ROWS][VECTORS] = {};
    const float* a = t.a + first * t.a_row;
    for (Int k = 0; k < t.depth; k++, a += t.a_column, panel += VECTORS)
#pragma GCC unroll 8
        for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) sums[i][v] += a[i * t.a_row] * panel[v];
    const bool is_whole = t.columns == VECTORS * LANES;
    float spilled[ROWS][VECTORS * LANES];
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) {
            Vector sum = sums[i][v];
            if (is_whole && t.addend)
                sum += t.beta * load(t.addend + (first + i) * t.addend_row + v * LANES);
            if (is_whole && t.bias) sum += load(t.bias + v * LANES);
            float* to = is_whole ? t.out + (first + i) * t.out_row : spilled[i];
            std::memcpy(to + v * LANES, &sum, sizeof sum);
        }
    if (is_whole) return;
    for (Int i = first; i < first + ROWS; i++)
        for (Int j = 0; j < t.columns; j++)
            t.out[i * t.out_row + j] = spilled[i - first][j] + (t.bias ? t.bias[j] : 0) +
                                       (t.addend ? t.beta * t.addend[i * t.addend_row + j] : 0);
}

// Copies alpha × a block of `b` into a panel, and multiplies rows `begin` to `end` with it.
template <int VECTORS>
void multiply_panel(const Tile tile, Matrices b, float alpha, Int begin, Int end) {
    if constexpr (VECTORS > 1)
        if (tile.columns <= (VECTORS - 1) * LANES)
            return multiply_panel<VECTORS - 1>(tile, b, alpha, begin, end);
    Vector panel[DEPTH * VECTORS];
    for (Int k = 0; k < tile.depth; k++) {
        const float* from = b.data + k * b.row;
        if (b.column == 1 && tile.columns == VECTORS * LANES) {
            for (int v = 0; v < VECTORS; v++) panel[k * VECTORS + v] = alpha * load(from + v * LANES);
        } else {
            float* to = reinterpret_cast<float*>(panel + k * VECTORS);
            std::fill_n(to + (VECTORS - 1) * LANES, LANES, 0.f);
            for (Int j = 0; j < tile.columns; j++) to[j] = alpha * from[j * b.column];
        }
    }
    constexpr int ROWS = VECTORS == 1 ? 8 : 6;
    for (; begin + ROWS <= end; begin += ROWS) multiply_tile<ROWS, VECTORS>(tile, panel, begin);
    for (; begin + 2 <= end; begin += 2) multiply_tile<2, VECTORS>(tile, panel, begin);
    if (begin < end) multiply_tile<1, VECTORS>(tile, panel, begin);
}

}  // namespace

// out [batch, m, n] = alpha a [batch, m, depth] b [batch, depth, n] + beta addend + bias [n]
struct Matmul {
    float* out;
    Matrices a, b, addend;  // The rows of the optional `addend` are contiguous.
    const float* bias;      // optional
    Int batch, m, n, depth;
    double alpha, beta;
    Int threads;
};

extern "C" Status matmul(const Matmul* arguments) {
    const Matmul p = *arguments;
    const Int m = p.m, n = p.n;
    over_ranges(p.batch * m, p.batch * m * n * p.depth / 32, p.threads, [=](Int begin, Int end) {
        // The rows that a block reads and writes stay in the second cache for all its panels.
        const Int block = std::max<Int>(CACHED / (n + DEPTH) / 24, 8) * 24;
        for (Int first = begin, last; first < end; first = last) {
            const Int s = first / m;
            last = std::min({first + block, (s + 1) * m, end});
            for (Int k = 0; k < p.depth || !k; k += DEPTH)
                for (Int j = 0; j < n; j += PANEL * LANES) {
                    Tile tile = {};
                    tile.a = p.a.data + s * p.a.batch + k * p.a.column;
                    tile.a_row = p.a.row, tile.a_column = p.a.column;
                    tile.out = p.out + s * m * n + j, tile.out_row = n;
                    tile.depth = std::min<Int>(DEPTH, p.depth - k);
                    tile.columns = std::min<Int>(PANEL * LANES, n - j);
                    if (k) {
                        tile.addend = tile.out, tile.addend_row = n, tile.beta = 1;
                    } else if (p.addend.data) {
                        tile.addend = p.addend.data + s * p.addend.batch + j;
                        tile.addend_row = p.addend.row, tile.beta = p.beta;
                    }
                    if (!k && p.bias) tile.bias = p.bias + j;
                    Matrices b = p.b;
                    b.data += s * b.batch + k * b.row + j * b.column;
                    multiply_panel<PANEL>(tile, b, p.alpha, first - s * m, last - s * m);
                }
        }
    });
    return DONE;
}
