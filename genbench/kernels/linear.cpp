// A quantized linear layer, or one for each of a mixture's experts, for any model and any number of rows.

#include <algorithm>
#include <numeric>
#include <vector>

#include "matmul.h"

namespace {

// `places` says which rows of x and out these are, or is null for the first so many.
template <class Format>
void linear(const Matrix& matrix, const Stored* x, int64_t rows, const int64_t* places, Stored* out, Team& team,
            char* scratch) {
    const Products products{usual_method(rows), nullptr, scratch, nullptr};
    const int64_t inputs = matrix.inputs, outputs = matrix.outputs;
    auto place = [=](int64_t row) { return places ? places[row] : row; };
    Inputs<Format> prepared(team, products, rows, inputs, [&](int64_t row) {
        return [=, from = x + place(row) * inputs](int64_t at) { return load(from + at, inputs - at); };
    });
    Matmul<Format>(team, matrix, prepared).share(team, [&](int64_t row, int64_t at, Floats values) {
        store(out + place(row) * outputs + at, values, outputs - at);
    });
}

}  // namespace

extern "C" int64_t scratch_bytes(int64_t rows, int64_t inputs, int threads) {
    return threads * sizeof(Team::Taken) + Products::prepared_bytes<Int8>(rows, inputs, threads);
}

extern "C" void linear(const Matrix* matrix, int bits, const Stored* x, int64_t rows, Stored* out, Team::Taken* scratch,
                       int threads) {
    Team::run({threads, nullptr}, scratch, [&](Team team) {
        (bits == 4 ? linear<Int4> : linear<Int8>)(*matrix, x, rows, nullptr, out, team, (char*)(scratch + threads));
    });
}

// Each row by its own expert of a stack that starts at `first`. Returns false if a row's is not among them.
extern "C" bool grouped_linear(const Matrix* first, int64_t count, const int64_t* experts, int bits, const Stored* x,
                               int64_t rows, Stored* out, Team::Taken* scratch, int threads) {
    if (std::any_of(experts, experts + rows, [=](int64_t each) { return each < 0 || each >= count; })) return false;
    std::vector<int64_t> order(rows);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [=](int64_t a, int64_t b) { return experts[a] < experts[b]; });
    const int64_t tiles = pieces(first->outputs, LANES);
    const int64_t bytes = tiles * (bits == 4 ? Int4::tile_bytes(*first) : Int8::tile_bytes(*first));
    Team::run({threads, nullptr}, scratch, [&](Team team) {
        for (int64_t start = 0, end = 0; start < rows; start = end) {
            const int64_t expert = experts[order[start]];
            while (end < rows && experts[order[end]] == expert) end++;
            Matrix own = *first;
            own.weights = (const char*)own.weights + expert * bytes;
            if (own.scales) own.scales += expert * tiles * LANES;
            (bits == 4 ? linear<Int4> : linear<Int8>)(own, x, end - start, &order[start], out, team,
                                                      (char*)(scratch + threads));
        }
    });
    return true;
}
