// A decode step in one parallel region: five phases a Llama's layer, with nothing but a barrier between them.
// engines/decoder.py says what the three structs' fields mean, and engines/cpu.py mirrors them. Null or 0 is for none.

#include "attention.h"
#include "matmul.h"
#include "team.h"

struct Layer {
    Matrix query, key, value, output, gate, up, down;
    const Stored *attention_norm, *attention_output_norm, *mlp_norm, *mlp_output_norm, *query_norm, *key_norm;
    int64_t rotary_width, window;
};

struct Model {
    const Layer* layers;
    int64_t layer_count;
    const Stored* norm;
    Matrix table, head;
    Activation activation;
    int64_t norms_span_heads;
    float norm_epsilon, norm_offset, attention_scale, attention_cap, residual_scale, logit_scale, logit_cap;
    float table_scale;  // From the table to the residual stream.
};

struct Batch {
    int64_t rows, capacity, threads;
    Stored* const* cache;           // Keys and values of each layer in turn: [rows][KV heads][capacity][HEAD_WIDTH].
    const float* const* rotations;  // Of each layer, [capacity][rotary_width]: cosines, then sines.
    const float* query_scales;      // [capacity].
    float* logits;                  // [rows][vocabulary].
    char* scratch;
    // Null unless the model is sharded. It sums [rows][width] over the ranks, in place.
    void (*all_reduce)(float*);
    int64_t rank;
};

namespace {

using Body = BODY_FORMAT;
using Head = HEAD_FORMAT;
using Table = TABLE_FORMAT;

template <class T>
INLINE float inverse_rms(const T* x, int64_t count, float epsilon) {
    Floats squares = {};
    for (int64_t at = 0; at < count; at += LANES) squares += load(x + at) * load(x + at);
    return 1 / __builtin_sqrtf(sum(squares) / count + epsilon);
}

// As torch's `max` does, it takes the first of equals, and a NaN over any number.
int64_t choose(const float* logits, int64_t count) {
    auto beats = [](auto a, auto b) { return (a > b) | ((a != a) & (b == b)); };
    int64_t best = 0, at = 0;
    for (; at + LANES <= count; at += LANES)
        if (largest(beats(load(logits + at), spread(logits[best])) & 1))
            for (int lane = 0; lane < LANES; lane++) best = beats(logits[at + lane], logits[best]) ? at + lane : best;
    for (; at < count; at++) best = beats(logits[at], logits[best]) ? at : best;
    return best;
}

// The sizes of a step, and where its working memory lies.
struct Workspace {
    const Batch& batch;
    const Layer& like;
    const int64_t rows = batch.rows, width = like.query.inputs, mlp_width = like.gate.outputs;
    const int64_t kv_heads = like.key.outputs / HEAD_WIDTH, projected_width = like.query.outputs + 2 * like.key.outputs;
    const int64_t most_stretches = stretches_for(rows * kv_heads, batch.threads);
    const int64_t prepared_bytes = greater(greater(width, mlp_width), like.query.outputs) * sizeof(float);
    int64_t bytes = 0;
    Team::Taken* const taken = take<Team::Taken>(batch.threads);
    float* const hidden = take<float>(rows * width);
    float* const change = take<float>(rows * width);
    float* const projected = take<float>(rows * projected_width);
    float* const gated = take<float>(rows * mlp_width);
    Attended* const attended = take<Attended>(rows * kv_heads * most_stretches * HEADS_PER_KV);
    char* const prepared = take<char>(greater(rows, batch.threads) * prepared_bytes);

    template <class T>
    T* take(int64_t count) {
        const uintptr_t start = (uintptr_t)batch.scratch + bytes;
        bytes += pieces(count * sizeof(T), CACHE_LINE) * CACHE_LINE;
        return (T*)start;
    }

    // Splitting the positions too gives every thread the same number of pieces.
    static int64_t stretches_for(int64_t heads, int64_t threads) {
        int64_t count = 1;
        while (heads * count % threads && heads * count < 8 * threads) count++;
        return count;
    }
};

// Each thread has one.
class Step : Workspace {
    const Model& model;
    Team team{taken};

    // `values_of(row)` gives a function from a column to a vector.
    template <class Format, class Rows>
    const typename Format::Input* prepare(int64_t inputs, Rows values_of) {
        // One row takes less time than a barrier, so each thread makes its own copy.
        const bool alone = rows == 1;
        const auto to = (typename Format::Input*)(prepared + (alone ? team.me * prepared_bytes : 0));
        const Range mine = alone ? Range{0, 1} : team.part(rows, team.me);
        for (int64_t row = mine.first; row < mine.end; row++)
            Format::prepare(to + row * Format::length(inputs), inputs, values_of(row));
        if (!alone) team.barrier();
        return to;
    }

    // For work that needs a whole row.
    template <class Work>
    void share_rows(Work work) {
        const Range mine = team.part(rows, team.me);
        for (int64_t row = mine.first; row < mine.end; row++) work(row);
        team.barrier();
    }

    // A function from a column to a vector of `x` under a norm, or as it is where there are no weights.
    INLINE auto under_norm(const float* x, int64_t count, const Stored* weights) const {
        const float scale = weights ? inverse_rms(x, count, model.norm_epsilon) : 1, offset = model.norm_offset;
        return
            [=](int64_t at) { return weights ? load(x + at) * scale * (load(weights + at) + offset) : load(x + at); };
    }

    template <class Format>
    const typename Format::Input* normalized(const Stored* weights) {
        return prepare<Format>(width, [&](int64_t row) { return under_norm(hidden + row * width, width, weights); });
    }

    // Adds a block's last product to the residual stream. One with a norm after it must be whole first.
    void add_matmul(const Matrix& matrix, const Stored* norm, const Body::Input* x) {
        float* const sums = norm ? change : hidden;
        const float scale = norm ? 1 : model.residual_scale;
        // The sum over the ranks must hold the residual once.
        const bool adds = !norm && !batch.rank;
        const Matmul<Body> matmul(matrix, x, rows, team.size);
        team.share(matmul.piece_count, [&](int64_t piece) {
            matmul.run(piece, [&](int64_t row, int64_t at, Floats values) {
                float* to = sums + row * width + at;
                store(to, adds ? load(to) + values * scale : values * scale);
            });
        });
        if (batch.all_reduce) {
            if (team.me == 0) batch.all_reduce(sums);
            team.barrier();
        }
        if (!norm) return;
        share_rows([&](int64_t row) {
            const auto normed = under_norm(change + row * width, width, norm);
            float* to = hidden + row * width;
            for (int64_t at = 0; at < width; at += LANES)
                store(to + at, load(to + at) + normed(at) * model.residual_scale);
        });
    }

    void project(const Layer& layer) {
        const auto x = normalized<Body>(layer.attention_norm);
        const Matmul<Body> parts[] = {{layer.query, x, rows, 1}, {layer.key, x, rows, 1}, {layer.value, x, rows, 1}};
        const int64_t columns[] = {0, layer.query.outputs, layer.query.outputs + layer.key.outputs};
        team.share(parts[0].piece_count + 2 * parts[1].piece_count, [&](int64_t piece) {
            int part = 0;
            while (piece >= parts[part].piece_count) piece -= parts[part++].piece_count;
            parts[part].run(piece, [&](int64_t row, int64_t at, Floats values) {
                store(projected + row * projected_width + columns[part] + at, values);
            });
        });
        if (!model.norms_span_heads) return;
        share_rows([&](int64_t row) {
            const auto normalize = [&](float* heads, int64_t count, const Stored* weights) {
                const auto normed = under_norm(heads, count, weights);
                for (int64_t at = 0; at < count; at += LANES) store(heads + at, normed(at));
            };
            normalize(projected + row * projected_width, layer.query.outputs, layer.query_norm);
            normalize(projected + row * projected_width + columns[1], layer.key.outputs, layer.key_norm);
        });
    }

    // `cosines` are one position's, and `half` is half the rotary width.
    void rotate(const float* head, const Stored* norm, const float* cosines, int64_t half, float scale,
                float* to) const {
        const auto normed = under_norm(head, HEAD_WIDTH, model.norms_span_heads ? nullptr : norm);
        for (int at = 0; at < HEAD_WIDTH; at += LANES) store(to + at, normed(at) * scale);
        const float* sines = cosines + half;
#pragma omp simd
        for (int64_t at = 0; at < half; at++) {
            const float first = to[at], second = to[at + half];
            to[at] = first * cosines[at] - second * sines[at];
            to[at + half] = second * cosines[at] + first * sines[at];
        }
    }

    // Returns the number of stretches.
    int64_t attend_to_cache(const Layer& layer, Stored* const* cache, const float* rotations, int64_t position) {
        const float* cosines = rotations + position * layer.rotary_width;
        const float scale = model.attention_scale * (batch.query_scales ? batch.query_scales[position] : 1);
        const int64_t half = layer.rotary_width / 2;
        const int64_t seen = layer.window ? lesser(layer.window, position + 1) : position + 1;
        const int64_t stretches = lesser(most_stretches, pieces(seen, 16)), oldest = position + 1 - seen;
        team.share(rows * kv_heads * stretches, [&](int64_t piece) {
            const int64_t stretch = piece % stretches, pair = piece / stretches, kv_head = pair % kv_heads;
            const float* row = projected + pair / kv_heads * projected_width;
            Stored *keys = cache[0] + pair * batch.capacity * HEAD_WIDTH,
                   *values = cache[1] + pair * batch.capacity * HEAD_WIDTH;
            if (stretch == stretches - 1) {  // No other reads the new position.
                const float* fresh = row + layer.query.outputs + kv_head * HEAD_WIDTH;
                float key[HEAD_WIDTH];
                rotate(fresh, layer.key_norm, cosines, half, 1, key);
                for (int at = 0; at < HEAD_WIDTH; at += LANES) {
                    store(keys + position * HEAD_WIDTH + at, load(key + at));
                    store(values + position * HEAD_WIDTH + at, load(fresh + layer.key.outputs + at));
                }
            }
            Query queries[HEADS_PER_KV];
            for (int head = 0; head < HEADS_PER_KV; head++)
                rotate(row + (kv_head * HEADS_PER_KV + head) * HEAD_WIDTH, layer.query_norm, cosines, half, scale,
                       queries[head]);
            const int64_t first = oldest + seen * stretch / stretches, end = oldest + seen * (stretch + 1) / stretches;
            attend(queries, keys + first * HEAD_WIDTH, values + first * HEAD_WIDTH, end - first, model.attention_cap,
                   attended + piece * HEADS_PER_KV);
        });
        return stretches;
    }

    void add_attention(const Layer& layer, int64_t stretches) {
        const auto x = prepare<Body>(layer.output.inputs, [&](int64_t row) {
            return [this, row, stretches](int64_t at) {
                const int64_t head = at / HEAD_WIDTH, pair = row * kv_heads + head / HEADS_PER_KV;
                return joined(attended + pair * stretches * HEADS_PER_KV + head % HEADS_PER_KV, stretches,
                              at % HEAD_WIDTH / LANES);
            };
        });
        add_matmul(layer.output, layer.attention_output_norm, x);
    }

    void gate(const Layer& layer) {
        const auto x = normalized<Body>(layer.mlp_norm);
        const Matmul<Body> gates(layer.gate, x, rows, team.size), ups(layer.up, x, rows, team.size);
        team.share(gates.piece_count, [&](int64_t piece) {
            gates.run(piece, [&](int64_t row, int64_t at, Floats values) {
                store(gated + row * mlp_width + at, activate(model.activation, values));
            });
            ups.run(piece, [&](int64_t row, int64_t at, Floats values) {
                store(gated + row * mlp_width + at, load(gated + row * mlp_width + at) * values);
            });
        });
    }

    void add_mlp(const Layer& layer) {
        add_matmul(layer.down, layer.mlp_output_norm, prepare<Body>(mlp_width, [&](int64_t row) {
                       return [x = gated + row * mlp_width](int64_t at) { return load(x + at); };
                   }));
    }

    void write_logits() {
        const int64_t vocabulary = model.head.outputs;
        const Matmul<Head> head(model.head, normalized<Head>(model.norm), rows, team.size);
        team.share(head.piece_count, [&](int64_t piece) {
            head.run(piece, [&](int64_t row, int64_t at, Floats values) {
                values *= model.logit_scale;
                if (model.logit_cap) values = soft_cap(values, model.logit_cap);
                store(batch.logits + row * vocabulary + at, values, vocabulary - at);
            });
        });
    }

  public:
    Step(const Model& model, const Batch& batch) : Workspace{batch, model.layers[0]}, model(model) {}

    void run(int64_t position, const int64_t* tokens, const float* embeddings, int64_t* chosen, float* their_logits) {
        share_rows([&](int64_t row) {
            float* to = hidden + row * width;
            if (tokens) {
                Table::look_up(model.table, tokens[row], to);
                for (int64_t at = 0; at < width; at += LANES) store(to + at, load(to + at) * model.table_scale);
            } else memcpy(to, embeddings + row * width, width * sizeof(float));
        });
        for (int64_t index = 0; index < model.layer_count; index++) {
            const Layer& layer = model.layers[index];
            project(layer);
            const int64_t stretches = attend_to_cache(layer, batch.cache + 2 * index, batch.rotations[index], position);
            add_attention(layer, stretches);
            gate(layer);
            add_mlp(layer);
        }
        write_logits();
        const Range mine = team.part(rows, team.me);
        for (int64_t row = mine.first; row < mine.end; row++) {
            const float* logits = batch.logits + row * model.head.outputs;
            chosen[row] = choose(logits, model.head.outputs);
            their_logits[row] = logits[chosen[row]];
        }
    }
};

}  // namespace

extern "C" int64_t scratch_bytes(const Model* model, const Batch* batch) {
    return Workspace{*batch, model->layers[0]}.bytes;
}

// It takes tokens or, where those are null, their embeddings.
// Returns 0, having done nothing, if a token or the position is out of range.
extern "C" int step(const Model* model, const Batch* batch, int64_t position, const int64_t* tokens,
                    const float* embeddings, int64_t* chosen, float* their_logits) {
    if (position < 0 || position >= batch->capacity) return 0;
    for (int64_t row = 0; tokens && row < batch->rows; row++)
        if (tokens[row] < 0 || tokens[row] >= model->table.outputs) return 0;
#pragma omp parallel num_threads(batch->threads)
    Step(*model, *batch).run(position, tokens, embeddings, chosen, their_logits);
    return 1;
}
