// Vectors of 16 lanes (AVX-512 with VNNI) or 8 (AVX2), and the number formats that they are loaded from.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define for_unrolled _Pragma("GCC unroll 16") for

#ifdef __AVX512VNNI__
#define SIMD(name) _mm512_##name
constexpr int LANES = 16;
using Register = __m512i;
using HalfRegister = __m256i;
#else
#define SIMD(name) _mm256_##name
constexpr int LANES = 8;
using Register = __m256i;
using HalfRegister = __m128i;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));
using Bytes = int8_t __attribute__((vector_size(LANES)));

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

// Keeps the compiler from loading a value again at each use.
template <class Vector>
INLINE Vector in_register(Vector value) {
    asm("" : "+v"(value));
    return value;
}

INLINE Floats spread(float value) { return SIMD(set1_ps)(value); }
INLINE Ints spread(int32_t value) { return (Ints)SIMD(set1_epi32)(value); }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Ints rounded(Floats values) { return (Ints)SIMD(cvtps_epi32)(values); }

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const float16* from) { return SIMD(cvtph_ps)(read<HalfRegister>(from)); }
INLINE Floats load(const bfloat16* from) {
    return (Floats)SIMD(slli_epi32)(SIMD(cvtepu16_epi32)(read<HalfRegister>(from)), 16);
}

INLINE void store(float* to, Floats values) { write(to, values); }
INLINE void store(float16* to, Floats values) { write(to, SIMD(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT)); }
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

template <class Vector, class Join>
INLINE Vector across_lanes(Vector values, Join join) {
    Floats v = (Floats)values;
    auto with = [&](Floats other) { v = (Floats)join((Vector)v, (Vector)other); };
#ifdef __AVX512VNNI__
    with(_mm512_shuffle_f32x4(v, v, 0x4E));
    with(_mm512_shuffle_f32x4(v, v, 0xB1));
#else
    with(_mm256_permute2f128_ps(v, v, 1));
#endif
    with(SIMD(shuffle_ps)(v, v, 0x4E));
    with(SIMD(shuffle_ps)(v, v, 0xB1));
    return (Vector)v;
}
template <class Vector>
INLINE auto sum(Vector values) {
    return across_lanes(values, [](Vector a, Vector b) { return a + b; })[0];
}
template <class Vector>
INLINE auto largest(Vector values) {
    return across_lanes(values, greater<Vector>)[0];
}

// The sums of four vectors, for little more than the price of one.
INLINE __m128 sums(const Floats (&v)[4]) {
    Floats ab = SIMD(unpacklo_ps)(v[0], v[1]) + SIMD(unpackhi_ps)(v[0], v[1]);
    Floats cd = SIMD(unpacklo_ps)(v[2], v[3]) + SIMD(unpackhi_ps)(v[2], v[3]);
    Floats all = SIMD(shuffle_ps)(ab, cd, 0x44) + SIMD(shuffle_ps)(ab, cd, 0xEE);
#ifdef __AVX512VNNI__
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
#else
    __m256 half = all;
#endif
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

// e^x = 2^n e^r, with a Taylor series for |r| <= ln(2) / 2. It is good to float32's last bits, and keeps a NaN.
INLINE Floats exponential(Floats x) {
    x = lesser(spread(88.0f), greater(spread(-87.0f), x));
    Ints n = rounded(x * 1.44269504f);
    Floats r = x - to_floats(n) * 0.693359375f + to_floats(n) * 2.12194440e-4f;
    Floats series = spread(1.0f);
    for_unrolled (int term = 7; term > 0; term--) series = 1.0f + series * (r * (1.0f / term));
    return series * (Floats)((n + 127) << 23);
}

// Into the second-level cache. Left alone, a core keeps too few reads in flight to fill its share of the memory bus.
template <int BYTES>
INLINE void prefetch(const void* now, int64_t ahead = 1024) {
    for_unrolled (int at = 0; at < BYTES; at += CACHE_LINE) __builtin_prefetch((const char*)now + ahead + at, 0, 2);
}
