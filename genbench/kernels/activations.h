// The gates' activations and the soft cap, to about float32's last bits. Each keeps a NaN.
#pragma once

#include "vectors.h"

// In the order of engines/decoder.py.
enum class Activation : int64_t { silu, gelu_tanh, gelu };

INLINE Floats activate(Activation activation, Floats x) {
    if (activation == Activation::silu) return x / (1.0f + exponential(-x));
    // (1 + tanh(y)) / 2 is the sigmoid of 2y.
    if (activation == Activation::gelu_tanh)
        return x / (1.0f + exponential(-x * (1.59576912f + 0.0713548163f * x * x)));
    // The normal distribution's tail, by Abramowitz and Stegun's 26.2.17.
    const Floats t = 1.0f / (1.0f + 0.2316419f * greater(x, -x));
    const Floats series = 0.31938153f + t * (-0.356563782f + t * (1.78147794f + t * (-1.82125598f + t * 1.33027443f)));
    const Floats tail = 0.39894228f * exponential(-0.5f * x * x) * t * series;
    return x * (x < 0 ? tail : 1.0f - tail);
}

// cap * tanh(x / cap). Near 0 the closed form cancels, so a Taylor series takes over.
INLINE Floats soft_cap(Floats x, float cap) {
    const Floats y = x * (1 / cap), square = y * y;
    const Floats series =
        1.0f + square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835))));
    return square < 1.0f / 16 ? x * series : cap - 2 * cap / (exponential(y + y) + 1.0f);
}
