/* The update rules. sgd.py and adam.py have the same operations in the same order, and so give the
 * same bits: change both or neither. */

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && (__GNUC__ >= 6 || __clang_major__ >= 14)
#define DISPATCHED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define DISPATCHED
#endif
#define INLINE static inline __attribute__((always_inline))

enum { SGD, ADAM };
enum { MAX_SLOTS = 3, BLOCK = 128 };

typedef struct {
    float rate, l2, momentum, nesterov, floor;
} Sgd;

typedef struct {
    float rate, l2, keep, shrink, beta1, gain1, beta2, gain2, unbias, eps, floor1, floor2;
} Adam;

typedef union {
    Sgd sgd;
    Adam adam;
    float values[sizeof(Adam) / sizeof(float)];
} Coefficients;

INLINE float flushed(float x, float floor) { return fabsf(x) < floor ? 0.0f : x; }

DISPATCHED static void sgd(const Sgd c, size_t n, float *restrict p, const float *restrict gradient,
                           float *restrict velocity) {
    for (size_t i = 0; i < n; i++) {
        float g = c.l2 != 0 ? gradient[i] + p[i] * c.l2 : gradient[i];
        if (velocity) {
            float b = velocity[i] = flushed(velocity[i] * c.momentum + g, c.floor);
            g = c.nesterov != 0 ? g + b * c.momentum : b;
        }
        p[i] -= g * c.rate;
    }
}

INLINE float decayed(const Adam c, float w) { return c.shrink != 0 ? w - w * c.shrink : w; }

INLINE void adam_span(const Adam c, size_t from, size_t to, float *restrict p,
                      const float *restrict gradient, float *restrict mean, float *restrict square,
                      float *restrict peak) {
    for (size_t i = from; i < to; i++) {
        float g = c.l2 != 0 ? gradient[i] + p[i] * c.l2 : gradient[i];
        float m = mean[i] = flushed(mean[i] * c.beta1 + g * c.gain1, c.floor1);
        float v = square[i] = flushed(square[i] * c.beta2 + g * g * c.gain2, c.floor2);
        if (peak) v = peak[i] = peak[i] > v ? peak[i] : v;
        p[i] = decayed(c, p[i] * c.keep - m / (sqrtf(v) * c.unbias + c.eps) * c.rate);
    }
}

INLINE int all_zero(const float *x, size_t n) {
    uint32_t seen = 0;
    for (size_t i = 0; i < n; i++) {
        uint32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        seen |= bits;
    }
    return seen << 1 == 0;
}

/* touched[b] is 0 while block b's moments are known to be zero, as for the tokens of an embedding that
 * no batch has held. A zero gradient then leaves only the weight decay to do, and the moments'
 * pages are neither read nor made resident. */
DISPATCHED static void adam(const Adam c, size_t n, float *p, const float *gradient, float *mean,
                            float *square, float *peak, unsigned char *touched) {
    int may_skip = c.l2 == 0 && c.floor1 > 0;
    for (size_t from = 0, to; from < n; from = to) {
        to = from + BLOCK;
        if (!touched[from / BLOCK]) {
            if (may_skip && to <= n && all_zero(gradient + from, BLOCK)) {
                if (c.keep != 1 || c.shrink != 0)
                    for (size_t i = from; i < to; i++) p[i] = decayed(c, p[i] * c.keep);
                continue;
            }
            touched[from / BLOCK] = 1;
        }
        while (to < n && touched[to / BLOCK]) to += BLOCK;
        if (to > n) to = n;
        if (peak) adam_span(c, from, to, p, gradient, mean, square, peak);
        else adam_span(c, from, to, p, gradient, mean, square, NULL);
    }
}
