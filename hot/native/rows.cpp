// The operators of `hot/operators.py` that work row by row, and their gradients.
#include "common.h"

#define EACH_CHANNEL _Pragma("omp simd") for (Int c = 0; c < width; c++)

// libm's exp is a call, which would keep a loop from using vectors.
static inline float sigmoid(float x) {
    x = x < -50 ? 50 : x > 50 ? -50 : -x;
    const float rounded = x * 1.44269504f + 12582912.f;  // Its last bits are round(x / ln 2).
    const float n = rounded - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const float tail = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)));
    uint32_t bits;
    float power;
    std::memcpy(&bits, &rounded, 4);
    bits = (bits + 127) << 23;
    std::memcpy(&power, &bits, 4);
    return 1 / (1 + power * (1 + r * (1 + r * (0.5f + r * tail))));
}

static inline float silu_slope(float x, float s) { return s * (1 + x * (1 - s)); }

// A hash of the position, so the backward pass needs no stored mask.
static inline uint32_t draw(uint32_t position, uint32_t seed) {
    uint32_t x = position * 0x9e3779b9u + seed;
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// Without `b`, the sum of `a`.
static inline float dot(const float* a, const float* b, Int width) {
    Vector sums = {};
    Int c = 0;
    for (; c + LANES <= width; c += LANES) sums += b ? load(a + c) * load(b + c) : load(a + c);
    float sum = total(sums);
    for (; c < width; c++) sum += b ? a[c] * b[c] : a[c];
    return sum;
}

template <class Body>
static Status each_row(Int rows, Int width, Int threads, Body body) {
    over_ranges(rows, rows * width, threads, [=](Int begin, Int end) {
        const Body own = body;  // The compiler then knows that no store changes its fields.
        for (Int r = begin; r < end; r++) own(r);
    });
    return DONE;
}

// Clears `out`, and has `body` add each item to its row. Each thread reads all indices and adds to
// its own rows, so it needs no sorting or atomics.
template <class Body>
static Status each_item(Table out, Int threads, Body body) {
    over_ranges(out.rows, out.items * out.width, threads, [=](Int begin, Int end) {
        const Body own = body;
        std::fill(out.data + begin * out.width, out.data + end * out.width, 0.f);
        for (Int t = 0; t < out.items; t++)
            if (begin <= out.row(t) && out.row(t) < end) own(out[t], t);
    });
    return DONE;
}

struct SumProducts {
    Table out, left, right;  // `right` is optional, and may have one weight for each row.
    double scale;
    Int threads;
};

extern "C" Status sum_products(const SumProducts* arguments) {
    const Table out = arguments->out, left = arguments->left, right = arguments->right;
    const Int items = out.items, width = out.width, threads = arguments->threads;
    const float scale = arguments->scale;
    const bool has_weights = right && right.width == 1;
    if (const Status status = check(items, width, {out, left})) return status;
    if (const Status status = check(items, has_weights ? 1 : width, {right})) return status;
    if (!out.index && items)  // An empty index has no address either.
        return each_row(items, width, threads, [=](Int t) {
            float *y = out[t], *a = left[t], *b = right ? right[t] : nullptr;
            if (b && !has_weights) {
                EACH_CHANNEL y[c] = scale * a[c] * b[c];
            } else {
                const float weight = b ? scale * *b : scale;
                EACH_CHANNEL y[c] = weight * a[c];
            }
        });
    return each_item(out, threads, [=](float* y, Int t) {
        float *a = left[t], *b = right ? right[t] : nullptr;
        if (b && !has_weights) {
            EACH_CHANNEL y[c] += scale * a[c] * b[c];
        } else {
            const float weight = b ? scale * *b : scale;
            EACH_CHANNEL y[c] += weight * a[c];
        }
    });
}

// In the kernels below, if the output's `gradient` is given, then `out` is the input's gradient.

struct Activate {
    Table out, own, first, second, gradient;
    Int threads;
};

extern "C" Status activate(const Activate* arguments) {
    const Activate t = *arguments;
    const Int rows = t.out.items, width = t.out.width;
    if (const Status status = check(rows, width, {t.own, t.first, t.second, t.gradient}))
        return status;
    return each_row(rows, width, t.threads, [=](Int r) {
        float *y = t.out[r], *x = t.own[r], *a = t.first[r], *b = t.second[r];
        if (t.gradient) {
            float* g = t.gradient[r];
            EACH_CHANNEL {
                const float sum = x[c] + a[c] + b[c];
                y[c] = g[c] * silu_slope(sum, sigmoid(sum));
            }
        } else {
            EACH_CHANNEL {
                const float sum = x[c] + a[c] + b[c];
                y[c] = sum * sigmoid(sum);
            }
        }
    });
}

// The sums of `activate`'s rows, which are never stored.
extern "C" Status sum_activated(const Activate* arguments) {
    const Activate t = *arguments;
    const Int width = t.out.width;
    if (const Status status = check(t.out.items, width, {t.out, t.own, t.first, t.second, t.gradient}))
        return status;
    return each_item(t.out, t.threads, [=](float* y, Int r) {
        float *x = t.own[r], *a = t.first[r], *b = t.second[r];
        if (t.gradient) {
            float* g = t.gradient[r];
            EACH_CHANNEL {
                const float sum = x[c] + a[c] + b[c];
                y[c] += g[c] * silu_slope(sum, sigmoid(sum));
            }
        } else {
            EACH_CHANNEL {
                const float sum = x[c] + a[c] + b[c];
                y[c] += sum * sigmoid(sum);
            }
        }
    });
}

struct Unary {
    Table out, input, gradient;
    Int threads;
};

extern "C" Status swiglu(const Unary* arguments) {
    const Unary t = *arguments;
    const Int rows = t.out.items, width = t.input.width / 2;
    if (check(rows, 2 * width, {t.input}) || check(rows, width, {t.gradient ? t.gradient : t.out}))
        return BAD_SHAPE;
    return each_row(rows, width, t.threads, [=](Int r) {
        float *y = t.out[r], *gate = t.input[r], *inner = gate + width;
        if (t.gradient) {
            float* g = t.gradient[r];
            EACH_CHANNEL {
                const float s = sigmoid(gate[c]);
                y[c] = g[c] * inner[c] * silu_slope(gate[c], s);
                y[width + c] = g[c] * gate[c] * s;
            }
        } else {
            EACH_CHANNEL y[c] = gate[c] * sigmoid(gate[c]) * inner[c];
        }
    });
}

extern "C" Status norm(const Unary* arguments) {
    const Unary t = *arguments;
    const Int rows = t.out.items, width = t.out.width;
    const float share = 1.f / width, epsilon = 1e-5;  // torch's
    if (const Status status = check(rows, width, {t.input, t.gradient})) return status;
    return each_row(rows, width, t.threads, [=](Int r) {
        float *y = t.out[r], *x = t.input[r];
        const float mean = share * dot(x, nullptr, width);
        EACH_CHANNEL y[c] = x[c] - mean;
        const float scale = 1 / std::sqrt(share * dot(y, y, width) + epsilon);
        if (t.gradient) {
            float* g = t.gradient[r];
            const float shift = share * dot(g, nullptr, width);
            const float slope = share * dot(g, y, width) * scale * scale;
            EACH_CHANNEL y[c] = scale * (g[c] - shift - y[c] * slope);
        } else {
            EACH_CHANNEL y[c] *= scale;
        }
    });
}

struct Dropout {
    Table out, input, residual;  // `residual` is optional.
    double share;
    Int seed, threads;
};

extern "C" Status dropout(const Dropout* arguments) {
    const Dropout t = *arguments;
    const Int rows = t.out.items, width = t.out.width;
    const uint32_t least = t.share * 4294967295.0, seed = t.seed;
    const float scale = 1 / (1 - t.share);
    if (const Status status = check(rows, width, {t.input, t.residual})) return status;
    return each_row(rows, width, t.threads, [=](Int r) {
        float *y = t.out[r], *x = t.input[r];
        const uint32_t first = r * width;
        EACH_CHANNEL y[c] = x[c] * (draw(first + uint32_t(c), seed) >= least ? scale : 0.f);
        if (t.residual) {
            float* z = t.residual[r];
            EACH_CHANNEL y[c] += z[c];
        }
    });
}
