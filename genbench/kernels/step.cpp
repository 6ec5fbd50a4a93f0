// A decode step, or a part of a prefill, in one parallel region: a layer's phases have only a barrier between them.
// engines/decoder.py says what the three structs' fields mean, and engines/cpu_step.py mirrors them.
// Null or 0 is for none.

#include "attention.h"
#include "matmul.h"
#include "prompt_attention.h"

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
    // The pass takes so many new tokens for each of these sequences, which are the cache's from the first on.
    int64_t sequences, tokens, first_sequence, capacity;
    Threads threads;
    Method method;
    Library library;
    Stored* const* cache;  // Keys and values of each layer in turn: [sequences][KV heads][capacity][HEAD_WIDTH].
    const float* const* rotations;  // Of each layer, [capacity][rotary_width]: cosines, then sines.
    const float* query_scales;      // [capacity].
    float* logits;                  // [sequences][vocabulary], of the last token. Null leaves the head out.
    char* scratch;
    // Null unless the model is sharded. It sums so many values over the ranks, in place.
    void (*all_reduce)(float*, int64_t);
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

// The sizes of a pass, and where its working memory lies. A row is one token of one sequence.
struct Workspace {
    const Model& model;
    const Batch& batch;
    const Layer& like = model.layers[0];
    const int64_t tokens = batch.tokens, rows = batch.sequences * tokens, threads = batch.threads.count;
    const int64_t width = like.query.inputs, mlp_width = like.gate.outputs, kv_heads = like.key.outputs / HEAD_WIDTH;
    const int64_t projected_width = like.query.outputs + 2 * like.key.outputs;
    const int64_t widest = greater(greater(width, mlp_width), like.query.outputs);
    const int64_t most_stretches = tokens > 1 ? 0 : stretches_for(rows * kv_heads, threads);
    // A prefill's head has few rows, and a quantized one is too large to restore for the library.
    const Method head_method = tokens == 1 && (batch.method != LIBRARY || std::is_same_v<Head, Plain>)
                                   ? batch.method
                                   : usual_method(batch.sequences);
    int64_t bytes = 0;
    Team::Taken* const taken = take<Team::Taken>(threads);
    float* const hidden = take<float>(rows * width);
    float* const change = take<float>(rows * width);
    // The projections have been used by the time that the MLP starts.
    float *const projected = take<float>(rows * greater(projected_width, mlp_width)), *const gated = projected;
    Attended* const attended = take<Attended>(rows * kv_heads * most_stretches * HEADS_PER_KV);
    char* const prepared = take<char>(greater(Products::prepared_bytes<Body>(rows, widest, threads),
                                              Products::prepared_bytes<Head>(batch.sequences, width, threads)));
    char* const for_library = take<char>(batch.method == LIBRARY ? library_bytes() : 0);
    const Products body{batch.method, batch.library, prepared, for_library};
    const Products head{head_method, batch.library, prepared, for_library};

    int64_t library_bytes() const {
        const int64_t most =
            greater(Products::library_bytes<Body>(rows, greater(projected_width, 2 * mlp_width), width),
                    Products::library_bytes<Body>(rows, width, widest));
        return head_method == LIBRARY ? greater(most, Products::library_bytes<Head>(rows, model.head.outputs, 0))
                                      : most;
    }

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

// Each thread that leads has one.
class Step : Workspace {
    Team team;
    // Of each sequence's first new token.
    const int64_t position;

    // A function from a column to a vector of `x` under a norm, or as it is where there are no weights.
    INLINE auto under_norm(const float* x, int64_t count, const Stored* weights) const {
        const float scale = weights ? inverse_rms(x, count, model.norm_epsilon) : 1, offset = model.norm_offset;
        return
            [=](int64_t at) { return weights ? load(x + at) * scale * (load(weights + at) + offset) : load(x + at); };
    }

    NOT_INLINE Inputs<Body> normalized(const Stored* weights) {
        return {team, body, rows, width, [&](int64_t row) { return under_norm(hidden + row * width, width, weights); }};
    }

    NOT_INLINE Inputs<Body> as_they_are(const float* x, int64_t inputs, int64_t stride) {
        return {team, body, rows, inputs,
                [=](int64_t row) { return [=](int64_t at) { return load(x + row * stride + at); }; }};
    }

    // Adds a block's last product to the residual stream. One with a norm after it must be whole first.
    NOT_INLINE void add_matmul(const Matrix& matrix, const Stored* norm, Inputs<Body> x) {
        float* const sums = norm ? change : hidden;
        const float scale = norm ? 1 : model.residual_scale;
        // The sum over the ranks must hold the residual once.
        const bool adds = !norm && !batch.rank;
        Matmul<Body>(team, matrix, x).share(team, [=](int64_t row, int64_t at, Floats values) {
            float* to = sums + row * width + at;
            store(to, adds ? load(to) + values * scale : values * scale);
        });
        if (batch.all_reduce) {
            if (team.me == 0) batch.all_reduce(sums, rows * width);
            team.barrier();
        }
        if (!norm) return;
        team.share(rows, [&](int64_t row) {
            const auto normed = under_norm(change + row * width, width, norm);
            float* to = hidden + row * width;
            for (int64_t at = 0; at < width; at += LANES)
                store(to + at, load(to + at) + normed(at) * model.residual_scale);
        });
    }

    void project(const Layer& layer) {
        auto x = normalized(layer.attention_norm);
        const Matmul<Body> parts[] = {{team, layer.query, x}, {team, layer.key, x}, {team, layer.value, x}};
        const int64_t columns[] = {0, layer.query.outputs, layer.query.outputs + layer.key.outputs};
        team.share_runs([&](int64_t owner) { return parts[0].pieces_of(owner) + 2 * parts[1].pieces_of(owner); },
                        [&](int64_t owner, int64_t piece) {
                            int part = 0;
                            while (piece >= parts[part].pieces_of(owner)) piece -= parts[part++].pieces_of(owner);
                            parts[part].run(owner, piece, [&](int64_t row, int64_t at, Floats values) {
                                store(projected + row * projected_width + columns[part] + at, values);
                            });
                        });
        if (!model.norms_span_heads) return;
        team.share(rows, [&](int64_t row) {
            const auto normalize = [&](float* heads, int64_t count, const Stored* weights) {
                const auto normed = under_norm(heads, count, weights);
                for (int64_t at = 0; at < count; at += LANES) store(heads + at, normed(at));
            };
            normalize(projected + row * projected_width, layer.query.outputs, layer.query_norm);
            normalize(projected + row * projected_width + columns[1], layer.key.outputs, layer.key_norm);
        });
    }

    NOT_INLINE void rotate(int64_t index, const float* head, const Stored* norm, int64_t position, float scale,
                           float* to) const {
        const int64_t half = model.layers[index].rotary_width / 2;
        const float* cosines = batch.rotations[index] + position * 2 * half;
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

    float* head_of(int64_t row, int64_t head) const { return projected + row * projected_width + head * HEAD_WIDTH; }

    // A pair is a sequence and a KV head. `index` is the layer's.
    Stored* cached(int64_t index, bool values, int64_t pair) const {
        const int64_t in_cache = batch.first_sequence * kv_heads + pair;
        return batch.cache[2 * index + values] + in_cache * batch.capacity * HEAD_WIDTH;
    }

    void write_to_cache(int64_t index, int64_t pair, int64_t token) const {
        const Layer& layer = model.layers[index];
        const float* fresh = head_of(pair / kv_heads * tokens + token, kv_heads * HEADS_PER_KV + pair % kv_heads);
        const int64_t start = (position + token) * HEAD_WIDTH;
        Stored *const keys = cached(index, false, pair) + start, *const values = cached(index, true, pair) + start;
        float key[HEAD_WIDTH];
        rotate(index, fresh, layer.key_norm, position + token, 1, key);
        for (int at = 0; at < HEAD_WIDTH; at += LANES) {
            store(keys + at, load(key + at));
            store(values + at, load(fresh + layer.key.outputs + at));
        }
    }

    // A pair's queries are those of its first token, then those of the next.
    float* query_of(int64_t pair, int64_t query) const {
        return head_of(pair / kv_heads * tokens + query / HEADS_PER_KV,
                       pair % kv_heads * HEADS_PER_KV + query % HEADS_PER_KV);
    }

    // Returns its position.
    int64_t read_query(int64_t index, int64_t pair, int64_t query, float* to) const {
        const int64_t at = position + query / HEADS_PER_KV;
        const float scale = model.attention_scale * (batch.query_scales ? batch.query_scales[at] : 1);
        rotate(index, query_of(pair, query), model.layers[index].query_norm, at, scale, to);
        return at;
    }

    Inputs<Body> attend_for_one_token(int64_t index) {
        const int64_t window = model.layers[index].window, seen = window ? lesser(window, position + 1) : position + 1;
        const int64_t stretches = lesser(most_stretches, pieces(seen, 16)), oldest = position + 1 - seen;
        team.share(rows * kv_heads * stretches, [&](int64_t piece) {
            const int64_t stretch = piece % stretches, pair = piece / stretches;
            if (stretch == stretches - 1) write_to_cache(index, pair, 0);  // No other reads the new position.
            Query queries[HEADS_PER_KV];
            for (int head = 0; head < HEADS_PER_KV; head++) read_query(index, pair, head, queries[head]);
            const Range own = part_of(seen, stretch, stretches);
            const int64_t start = (oldest + own.first) * HEAD_WIDTH;
            attend(queries, cached(index, false, pair) + start, cached(index, true, pair) + start, own.size(),
                   model.attention_cap, attended + piece * HEADS_PER_KV);
        });
        return {team, body, rows, like.output.inputs, [&](int64_t row) {
                    return [this, row, stretches](int64_t at) {
                        const int64_t head = at / HEAD_WIDTH, pair = row * kv_heads + head / HEADS_PER_KV;
                        return joined(attended + pair * stretches * HEADS_PER_KV + head % HEADS_PER_KV, stretches,
                                      at % HEAD_WIDTH / LANES);
                    };
                }};
    }

    // Each result takes its query's place.
    Inputs<Body> attend_for_many_tokens(int64_t index) {
        team.share(rows, [&](int64_t row) {
            for (int64_t head = 0; head < kv_heads; head++)
                write_to_cache(index, row / tokens * kv_heads + head, row % tokens);
        });
        const int64_t queries = tokens * HEADS_PER_KV, blocks = pieces(queries, PromptAttention::QUERIES);
        team.share(batch.sequences * kv_heads * blocks, [&](int64_t piece) {
            // Late blocks have more to do, so they take turns with early ones, and any run of pieces is about as long.
            const int64_t pair = piece / blocks, turn = piece % blocks;
            const int64_t first = (turn % 2 ? turn / 2 : blocks - 1 - turn / 2) * PromptAttention::QUERIES;
            PromptAttention attention;
            attention.run(
                lesser<int64_t>(PromptAttention::QUERIES, queries - first),
                [&](int query, float* to) { return read_query(index, pair, first + query, to); },
                [&](int query) { return query_of(pair, first + query); }, cached(index, false, pair),
                cached(index, true, pair), model.layers[index].window, model.attention_cap);
        });
        return as_they_are(projected, like.output.inputs, projected_width);
    }

    void gate(const Layer& layer) {
        auto x = normalized(layer.mlp_norm);
        const Matmul<Body> gates(team, layer.gate, x), ups(team, layer.up, x);
        team.share_runs([&](int64_t owner) { return gates.pieces_of(owner); },
                        [&](int64_t owner, int64_t piece) {
                            gates.run(owner, piece, [&](int64_t row, int64_t at, Floats values) {
                                store(gated + row * mlp_width + at, activate(model.activation, values));
                            });
                            ups.run(owner, piece, [&](int64_t row, int64_t at, Floats values) {
                                store(gated + row * mlp_width + at, load(gated + row * mlp_width + at) * values);
                            });
                        });
    }

    void choose_tokens(int64_t* chosen, float* their_logits) {
        const int64_t vocabulary = model.head.outputs;
        Inputs<Head> x(team, head, batch.sequences, width, [&](int64_t sequence) {
            return under_norm(hidden + ((sequence + 1) * tokens - 1) * width, width, model.norm);
        });
        Matmul<Head>(team, model.head, x).share(team, [&](int64_t row, int64_t at, Floats values) {
            values *= model.logit_scale;
            if (model.logit_cap) values = soft_cap(values, model.logit_cap);
            store(batch.logits + row * vocabulary + at, values, vocabulary - at);
        });
        team.share(batch.sequences, [&](int64_t row) {
            const float* logits = batch.logits + row * vocabulary;
            chosen[row] = choose(logits, vocabulary);
            their_logits[row] = logits[chosen[row]];
        });
    }

  public:
    Step(const Model& model, const Batch& batch, Team team, int64_t position)
        : Workspace{model, batch}, team(team), position(position) {}

    NOT_INLINE void run(const int64_t* ids, const float* embeddings, int64_t* chosen, float* their_logits) {
        team.share(rows, [&](int64_t row) {
            float* to = hidden + row * width;
            if (ids) {
                Table::look_up(model.table, ids[row], to);
                for (int64_t at = 0; at < width; at += LANES) store(to + at, load(to + at) * model.table_scale);
            } else memcpy(to, embeddings + row * width, width * sizeof(float));
        });
        for (int64_t index = 0; index < model.layer_count; index++) {
            const Layer& layer = model.layers[index];
            project(layer);
            add_matmul(layer.output, layer.attention_output_norm,
                       tokens == 1 ? attend_for_one_token(index) : attend_for_many_tokens(index));
            gate(layer);
            add_matmul(layer.down, layer.mlp_output_norm, as_they_are(gated, mlp_width, mlp_width));
        }
        if (batch.logits) choose_tokens(chosen, their_logits);
    }
};

}  // namespace

extern "C" int64_t scratch_bytes(const Model* model, const Batch* batch) { return Workspace{*model, *batch}.bytes; }

// It takes ids or, where those are null, their embeddings.
// Returns 0, having done nothing, if an id or the position is out of range.
extern "C" int step(const Model* model, const Batch* batch, int64_t position, const int64_t* ids,
                    const float* embeddings, int64_t* chosen, float* their_logits) {
    if (position < 0 || position + batch->tokens > batch->capacity) return 0;
    for (int64_t row = 0; ids && row < batch->sequences * batch->tokens; row++)
        if (ids[row] < 0 || ids[row] >= model->table.outputs) return 0;
    auto run = [&](Team team) { Step(*model, *batch, team, position).run(ids, embeddings, chosen, their_logits); };
    Team::Taken* const taken = Workspace{*model, *batch}.taken;
    if (batch->method == LIBRARY) run(Team::led_by_caller(batch->threads, taken));
    else Team::run(batch->threads, taken, run);
    return 1;
}
