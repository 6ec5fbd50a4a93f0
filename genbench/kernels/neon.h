// The primitives of x86.h in Arm's 4 lanes, with its dot product and, if it has that, i8mm. Only vectors.h includes
// this.

#include <arm_neon.h>

template <class Vector>
INLINE Vector in_register(Vector value) {
    asm("" : "+w"(value));
    return value;
}

INLINE Floats spread(float value) { return vdupq_n_f32(value); }
INLINE Ints spread(int32_t value) { return vdupq_n_s32(value); }
INLINE Ints rounded(Floats values) { return vcvtnq_s32_f32(values); }

INLINE Floats load(const float16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
INLINE Floats load(const bfloat16* from) { return (Floats)vshll_n_u16(read<uint16x4_t>(from), 16); }
INLINE void store(float16* to, Floats values) { write(to, vcvt_f16_f32(values)); }

template <class Vector, class Join>
INLINE Vector across_lanes(Vector values, Join join) {
    values = join(values, (Vector)vextq_f32((Floats)values, (Floats)values, 2));
    return join(values, (Vector)vrev64q_f32((Floats)values));
}

INLINE Four sums(const Floats (&v)[4]) { return vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])); }

INLINE void interleave(Floats a, Floats b, Floats& first, Floats& second) {
    first = vzip1q_f32(a, b);
    second = vzip2q_f32(a, b);
}

constexpr int RAISE = 0;
INLINE Ints add_bytes(Ints total, Ints w, Ints x) { return vdotq_s32(total, (int8x16_t)w, (int8x16_t)x); }
INLINE Ints add_nibbles(Ints total, Ints w, Ints x) { return add_bytes(total, w, x); }
INLINE Ints finish_nibbles(Ints total) { return total; }

#ifdef __ARM_FEATURE_MATMUL_INT8
#define TWO_ROWS_AT_ONCE
// Two `add_bytes` for each of two rows of inputs. The totals hold half of each row until `part_rows`.
INLINE void add_two_rows(Ints& a, Ints& b, Ints w, Ints next_w, const int8_t* row, const int8_t* next_row) {
    const int8x16_t x = vcombine_s8(vld1_s8(row), vld1_s8(next_row));
    a = vmmlaq_s32(a, x, (int8x16_t)vzip1q_s32(w, next_w));
    b = vmmlaq_s32(b, x, (int8x16_t)vzip2q_s32(w, next_w));
}
INLINE void part_rows(Ints& a, Ints& b) {
    const Ints first = vcombine_s32(vget_low_s32(a), vget_low_s32(b));
    b = vcombine_s32(vget_high_s32(a), vget_high_s32(b));
    a = first;
}
#endif
