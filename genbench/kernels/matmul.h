// A matrix multiplication by one of three methods, in pieces that threads can share.
#pragma once

#include "blocks.h"

// engines/cpu_step.py mirrors both.
enum Method : int64_t {
    // For a few rows: the weights pass once, as fast as memory gives them.
    STREAMED,
    // For many: blocks.h.
    BLOCKED,
    // torch's own, which may have matrix units that these kernels do not use. Its team must be led by the caller.
    LIBRARY
};
// Where no race decides. In races on a Zen 5, the two crossed between 8 and 16 rows.
INLINE Method usual_method(int64_t rows) { return rows > 2 * ROWS_AT_ONCE ? BLOCKED : STREAMED; }

// out [rows][outputs] = x [rows][inputs] by weights: plain ones as they lie, or else restored, as [inputs][outputs].
using Library = void (*)(void* out, const void* x, const void* weights, int64_t rows, int64_t outputs, int64_t inputs);

// How a pass multiplies, and its working memory for that.
struct Products {
    Method method;
    Library library;
    // `prepared_bytes` for the inputs, and for the library `library_bytes`.
    char *prepared, *for_library;

    template <class Format>
    static int64_t prepared_bytes(int64_t rows, int64_t inputs, int64_t threads) {
        return greater(pieces(rows, LANES) * LANES, threads) * row_bytes<Format>(inputs);
    }
    // Enough for any method, and for an integer panel's padding.
    template <class Format>
    static int64_t row_bytes(int64_t inputs) {
        return pieces(inputs, 1024) * 1024 * (std::is_same_v<Format, Plain> ? sizeof(Plain::Input) : sizeof(bfloat16));
    }
    // For all the products of one Inputs. They have these outputs in all.
    template <class Format>
    static int64_t library_bytes(int64_t rows, int64_t outputs, int64_t inputs) {
        return std::is_same_v<Format, Plain> ? rows * outputs * sizeof(Stored) : (rows + inputs) * outputs * 2;
    }
};

// Rows, in the form that the format and the method take.
template <class Format>
struct Inputs {
    // Matrix units take bfloat16, which holds an int8 code exactly.
    using Library = std::conditional_t<std::is_same_v<Format, Plain>, Stored, bfloat16>;
    const Products& products;
    const int64_t rows;
    char* data = products.prepared;
    // What its products have left of the library's memory.
    char* unused = products.for_library;

    // `values_of(row)` gives a function from a column to a vector.
    template <class Rows>
    INLINE Inputs(Team& team, const Products& products, int64_t rows, int64_t inputs, Rows values_of)
        : products(products), rows(rows) {
        constexpr int64_t TOGETHER = Blocks<Format>::ROWS_TOGETHER;
        auto streamed = [&](int64_t row) {
            const auto to = (typename Format::Input*)data + row * Format::length(inputs);
            Format::prepare([=](int64_t at) { return to + at; }, inputs, values_of(row));
        };
        if (products.method == BLOCKED)
            team.share(pieces(rows, TOGETHER), [&](int64_t piece) {
                const Range own{piece * TOGETHER, lesser(rows, (piece + 1) * TOGETHER)};
                Blocks<Format>::prepare(data, rows, own, inputs, values_of);
            });
        else if (products.method == LIBRARY)
            team.share(rows, [&](int64_t row) {
                Plain::prepare([&](int64_t at) { return (Library*)data + row * inputs + at; }, inputs, values_of(row));
            });
        else if (rows > 1) team.share(rows, streamed);
        else {
            // One row takes less time than a barrier, so each thread makes its own copy.
            data += team.me * Products::row_bytes<Format>(inputs);
            streamed(0);
        }
    }
};

// A thread's pieces cover its own share of the weights, in their order. `place` put those on its NUMA node.
template <class Format>
class Matmul {
    using Library = typename Inputs<Format>::Library;
    const Matrix& matrix;
    const Inputs<Format>& x;
    const Method method = x.products.method;
    const int64_t threads, tile_count = pieces(matrix.outputs, LANES), row_blocks = pieces(x.rows, PIECE_ROWS);
    // Fewer where threads would otherwise go without.
    const int64_t block_tiles = std::is_same_v<Format, Plain> || method == LIBRARY
                                    ? greater<int64_t>(1, lesser(PIECE_TILES, tile_count* row_blocks / (4 * threads)))
                                    : Blocks<Format>::TILES;
    const Library* multiplied = nullptr;

    // Of a piece: its rows, and its tiles, which lie `step` apart.
    struct Piece {
        Range rows, tiles;
        int64_t step;
    };

    // A streamed piece is three or four tiles that lie far apart. So a run of pieces reads the weights as that many
    // long streams, which memory serves faster than one.
    static int64_t streams_for(int64_t tiles) { return pieces(tiles, 3) * 3 < pieces(tiles, 4) * 4 ? 3 : 4; }

    Range blocks_of(int64_t owner) const {
        return part_of(pieces(tile_count, block_tiles) * row_blocks, owner, threads);
    }

    Range rows_of(int64_t block) const {
        const Range bands = part_of(pieces(x.rows, LANES), block, row_blocks);
        return {bands.first * LANES, lesser(x.rows, bands.end * LANES)};
    }

    NOT_INLINE Piece stream(int64_t owner, int64_t piece, Results& out) const {
        const Range own = part_of(tile_count, owner, threads);
        const int64_t streams = streams_for(own.size()), length = pieces(own.size(), streams);
        const Range rows = rows_of(piece / length);
        // A stream that has run out repeats the last tile, which is not emitted again.
        int64_t tiles[MOST_TILES];
        for (int t = 0; t < MOST_TILES; t++) tiles[t] = lesser(own.first + piece % length + t * length, own.end - 1);
        for (int64_t row = 0; row < rows.size(); row += ROWS_AT_ONCE)
            with_constant<ROWS_AT_ONCE>(lesser<int64_t>(ROWS_AT_ONCE, rows.size() - row), [&](auto some) {
                Floats few[ROWS_AT_ONCE][MOST_TILES];
                const auto inputs = (const typename Format::Input*)x.data;
                (streams == 4
                     ? Format::template multiply<some, 4>
                     : Format::template multiply<some, 3>)(matrix, tiles,
                                                           inputs + (rows.first + row) * Format::length(matrix.inputs),
                                                           Pass(row / ROWS_AT_ONCE, pieces(rows.size(), ROWS_AT_ONCE),
                                                                Format::tile_bytes(matrix)),
                                                           few);
                for (int r = 0; r < some; r++)
                    for (int t = 0; t < streams; t++) out[t][row + r] = few[r][t];
            });
        return {rows, {tiles[0], own.end}, length};
    }

    NOT_INLINE Piece block(int64_t index, Results& out) const {
        const int64_t first = index / row_blocks * block_tiles;
        const Range rows = rows_of(index % row_blocks), tiles{first, lesser(tile_count, first + block_tiles)};
        if (method == BLOCKED) Blocks<Format>::multiply(matrix, tiles, x.data, x.rows, rows, out);
        else
            for (int64_t row = rows.first; row < rows.end; row++)
                for (int64_t at = tiles.first * LANES, t = 0; t < tiles.size(); at += LANES, t++) {
                    out[t][row - rows.first] = load(multiplied + row * matrix.outputs + at, matrix.outputs - at);
                    if (matrix.scales) out[t][row - rows.first] *= load(matrix.scales + at);
                }
        return {rows, tiles, 1};
    }

    // The outputs must be whole tiles.
    NOT_INLINE const void* restored(Team& team, Library* to) const {
        if constexpr (std::is_same_v<Format, Plain>) return matrix.weights;
        else {
            team.share(Format::length(matrix.inputs), [&](int64_t group) {
                const char* from = (const char*)matrix.weights + group * Format::GROUP_BYTES;
                for (int64_t tile = 0; tile < tile_count; tile++, from += Format::tile_bytes(matrix)) {
                    Integers::Unpacked w;
                    Format::unpack(from, w);
                    for (int at = 0; at < Integers::GROUP; at++) {
                        const Ints codes = w.quads[at / 4] >> at % 4 * 8 & 0xFF;
                        store(to + (group * Integers::GROUP + at) * matrix.outputs + tile * LANES,
                              std::is_same_v<Format, Int4> ? to_floats(codes) * w.scales + w.offsets
                                                           : to_floats((codes ^ (128 - RAISE)) - 128));
                    }
                }
            });
            return to;
        }
    }

  public:
    Matmul(Team& team, const Matrix& matrix, Inputs<Format>& inputs) : matrix(matrix), x(inputs), threads(team.size) {
        if (method != LIBRARY) return;
        const auto out = (Library*)inputs.unused;
        inputs.unused += x.rows * matrix.outputs * sizeof(Library);
        x.products.library(out, x.data, restored(team, (Library*)inputs.unused), x.rows, matrix.outputs, matrix.inputs);
        multiplied = out;
    }

    int64_t pieces_of(int64_t owner) const {
        if (method != STREAMED) return blocks_of(owner).size();
        const int64_t tiles = part_of(tile_count, owner, threads).size();
        return pieces(tiles, streams_for(tiles)) * row_blocks;
    }

    // Calls `emit(row, first output, values)`. The last values may reach past the matrix's outputs.
    template <class Emit>
    INLINE void run(int64_t owner, int64_t piece, Emit emit) const {
        Results out;
        const auto [rows, tiles, step] =
            method == STREAMED ? stream(owner, piece, out) : block(blocks_of(owner).first + piece, out);
        for (int64_t row = rows.first; row < rows.end; row++)
            for (int64_t tile = tiles.first, t = 0; tile < tiles.end; tile += step, t++) {
                const int64_t at = tile * LANES;
                const Floats bias = matrix.bias ? load(matrix.bias + at, matrix.outputs - at) : Floats{};
                emit(row, at, out[t][row - rows.first] + bias);
            }
    }

    // All of it.
    template <class Emit>
    INLINE void share(Team& team, Emit emit) const {
        team.share_runs([&](int64_t owner) { return pieces_of(owner); },
                        [&](int64_t owner, int64_t piece) { run(owner, piece, emit); });
    }
};
