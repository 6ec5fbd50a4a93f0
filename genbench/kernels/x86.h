// The vector primitives in 16 lanes (AVX-512 with VNNI) or 8 (AVX2). Only vectors.h includes this.

#include <immintrin.h>

#ifdef __AVX512VNNI__
#define SIMD(name) _mm512_##name
using Register = __m512i;
using HalfRegister = __m256i;
#else
#define SIMD(name) _mm256_##name
using Register = __m256i;
using HalfRegister = __m128i;
#endif

// Keeps the compiler from loading a value again at each use.
template <class Vector>
INLINE Vector in_register(Vector value) {
    asm("" : "+v"(value));
    return value;
}

INLINE Floats spread(float value) { return SIMD(set1_ps)(value); }
INLINE Ints spread(int32_t value) { return (Ints)SIMD(set1_epi32)(value); }
INLINE Ints rounded(Floats values) { return (Ints)SIMD(cvtps_epi32)(values); }

INLINE Floats load(const float16* from) { return SIMD(cvtph_ps)(read<HalfRegister>(from)); }
INLINE Floats load(const bfloat16* from) {
    return (Floats)SIMD(slli_epi32)(SIMD(cvtepu16_epi32)(read<HalfRegister>(from)), 16);
}
INLINE void store(float16* to, Floats values) { write(to, SIMD(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT)); }

// Every lane gets the join of all.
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

// The sums of four vectors, for little more than the price of one.
INLINE Four sums(const Floats (&v)[4]) {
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

// The lanes of `a` and `b` in turns: the first half of that, and the second.
INLINE void interleave(Floats a, Floats b, Floats& first, Floats& second) {
#ifdef __AVX512VNNI__
    const Ints order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    first = _mm512_permutex2var_ps(a, (Register)order, b);
    second = _mm512_permutex2var_ps(a, (Register)(order + 8), b);
#else
    const Floats low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    first = _mm256_permute2f128_ps(low, high, 0x20);
    second = _mm256_permute2f128_ps(low, high, 0x31);
#endif
}

// Each lane adds the products of its four bytes: of weights that were raised by RAISE, or of weights of four bits.
#ifdef __AVX512VNNI__
// The instruction wants one side unsigned.
constexpr int RAISE = 128;
INLINE Ints add_bytes(Ints total, Ints w, Ints x) {
    // g++ copies the intrinsic's total to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(w), "v"(x));
    return total;
}
INLINE Ints add_nibbles(Ints total, Ints w, Ints x) { return add_bytes(total, w, x); }
INLINE Ints finish_nibbles(Ints total) { return total; }
#else
// Raised weights would overflow this one's 16 bits, so their signs move to the inputs.
constexpr int RAISE = 0;
INLINE Ints finish_nibbles(Ints total) { return (Ints)_mm256_madd_epi16((Register)total, _mm256_set1_epi16(1)); }
INLINE Ints add_bytes(Ints total, Ints w, Ints x) {
    const Register pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8((Register)w), _mm256_sign_epi8((Register)x, (Register)w));
    return total + finish_nibbles((Ints)pairs);
}
// 16 products of at most 15 x 127 fit in 16 bits.
INLINE Ints add_nibbles(Ints total, Ints w, Ints x) {
    return (Ints)_mm256_add_epi16((Register)total, _mm256_maddubs_epi16((Register)w, (Register)x));
}
#endif

#ifdef __AVX512BF16__
#define BFLOAT16_PAIRS
// Each lane adds the products of its two bfloat16 values.
INLINE Floats add_pairs(Floats total, Floats a, Floats b) { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); }
// Each lane gets a value of each, in bfloat16.
INLINE Floats paired(Floats first, Floats second) {
    const Ints order = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16);
    return (Floats)_mm512_permutexvar_epi16((Register)order, (Register)_mm512_cvtne2ps_pbh(second, first));
}
#endif
