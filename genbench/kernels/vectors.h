// Vectors of as many lanes as the CPU has, and the number formats that they are loaded from.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define NOT_INLINE __attribute__((noinline))
#define for_unrolled _Pragma("GCC unroll 16") for

#if defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#elif defined(__AVX512VNNI__)
constexpr int LANES = 16, REGISTERS = 32;
#else
constexpr int LANES = 8, REGISTERS = 16;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));
using Bytes = int8_t __attribute__((vector_size(LANES)));
using Four = float __attribute__((vector_size(16)));

// Named as in torch, so that the build can pass the case's dtype.
using float32 = float;
struct bfloat16 {
    uint16_t bits;
};
struct float16 {
    uint16_t bits;
};

constexpr int CACHE_LINE = 64;

template <class T>
INLINE T lesser(T a, T b) {
    return a < b ? a : b;
}
template <class T>
INLINE T greater(T a, T b) {
    return a > b ? a : b;
}
INLINE int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }

template <class T>
INLINE T read(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}
template <class T>
INLINE void write(void* to, T value) {
    memcpy(to, &value, sizeof value);
}

#ifdef __aarch64__
#include "neon.h"
#else
#include "x86.h"
#endif

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE void store(float* to, Floats values) { write(to, values); }
INLINE void store(bfloat16* to, Floats values) {
    Ints bits = values == values ? (Ints)values : spread(0x7FC00000);  // Rounding could carry a NaN into zero.
    write(to, __builtin_convertvector((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, Shorts));
}

// For the end of a row, where `count` values are left. Lanes past them are zero.
template <class T>
INLINE Floats load(const T* from, int64_t count) {
    if (count >= LANES) return load(from);
    T padded[LANES] = {};
    if (count > 0) memcpy(padded, from, count * sizeof(T));
    return load(padded);
}
template <class T>
INLINE void store(T* to, Floats values, int64_t count) {
    if (count >= LANES) return store(to, values);
    T padded[LANES];
    store(padded, values);
    memcpy(to, padded, count * sizeof(T));
}

template <class Vector>
INLINE auto sum(Vector values) {
    return across_lanes(values, [](Vector a, Vector b) { return a + b; })[0];
}
template <class Vector>
INLINE auto largest(Vector values) {
    return across_lanes(values, [](Vector a, Vector b) { return greater(a, b); })[0];
}

// Of LANES vectors, in place.
inline NOT_INLINE void transpose(Floats* square) {
    Floats v[LANES], next[LANES];
    for_unrolled (int i = 0; i < LANES; i++) v[i] = square[i];
    for_unrolled (int round = 0; round < __builtin_ctz(LANES); round++) {
        for_unrolled (int i = 0; i < LANES / 2; i++) interleave(v[i], v[i + LANES / 2], next[2 * i], next[2 * i + 1]);
        for_unrolled (int i = 0; i < LANES; i++) v[i] = next[i];
    }
    for_unrolled (int i = 0; i < LANES; i++) square[i] = v[i];
}

// e^x = 2^n e^r, with a Taylor series for |r| <= ln(2) / 2. It is good to float32's last bits, and keeps a NaN.
INLINE Floats exponential(Floats x) {
    x = lesser(spread(88.0f), greater(spread(-87.0f), x));
    Ints n = rounded(x * 1.44269504f);
    Floats r = x - to_floats(n) * 0.693359375f + to_floats(n) * 2.12194440e-4f;
    Floats series = spread(1.0f / 5040);
    for_unrolled (float factorial : {720, 120, 24, 6, 2, 1, 1}) series = series * r + 1 / factorial;
    return series * (Floats)((n + 127) << 23);
}

// Into the second-level cache. Left alone, a core keeps too few reads in flight to fill its share of the memory bus.
template <int BYTES>
INLINE void prefetch(const void* now, int64_t ahead) {
    for_unrolled (int at = 0; at < BYTES; at += CACHE_LINE) __builtin_prefetch((const char*)now + ahead + at, 0, 2);
}

// Calls `run` with a count from 1 to MOST as a constant, so that its loops unroll.
template <int MOST, class Run>
INLINE void with_constant(int64_t count, Run run) {
    if (count == MOST) run(std::integral_constant<int, MOST>{});
    else if constexpr (MOST > 1) with_constant<MOST - 1>(count, run);
}
