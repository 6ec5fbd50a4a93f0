// A quantized linear layer, for any model and any number of rows.

#include "matmul.h"

namespace {

template <class Format>
void linear(const Matrix& matrix, const Stored* x, int64_t rows, Stored* out, Team& team, const Products& products) {
    const int64_t inputs = matrix.inputs, outputs = matrix.outputs;
    Inputs<Format> prepared(team, products, rows, inputs, [&](int64_t row) {
        return [=](int64_t at) { return load(x + row * inputs + at, inputs - at); };
    });
    Matmul<Format>(team, matrix, prepared).share(team, [&](int64_t row, int64_t at, Floats values) {
        store(out + row * outputs + at, values, outputs - at);
    });
}

}  // namespace

extern "C" int64_t scratch_bytes(int64_t rows, int64_t inputs, int threads) {
    return threads * sizeof(Team::Taken) + Products::prepared_bytes<Int8>(rows, inputs, threads);
}

extern "C" void linear(const Matrix* matrix, int bits, const Stored* x, int64_t rows, Stored* out, Team::Taken* scratch,
                       int threads) {
    const Products products{usual_method(rows), nullptr, (char*)(scratch + threads), nullptr};
    Team::run({threads, nullptr}, scratch,
              [&](Team team) { (bits == 4 ? linear<Int4> : linear<Int8>)(*matrix, x, rows, out, team, products); });
}
