// The families with one weight for each expert or group.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "golden/case.h"

namespace mc2 {
namespace {

// Rows, by peer and then by local expert.
using Runs = std::vector<std::vector<Matrix>>;

// Cuts up the rows that a rank sends, which are ordered by peer first or, if `by_expert`, by expert first.
Runs runs_of(const Rank& rank, const Matrix& rows, bool by_expert) {
    const Sizes counts = rank.options.sizes("send_counts");
    const size_t peers = rank.group("ep").size(), experts = rank.tensor("gmm_weight").shape.at(0);
    Runs runs(peers, std::vector<Matrix>(experts));
    size_t first = 0;
    for (size_t i = 0; i < peers * experts; ++i) {
        const size_t peer = by_expert ? i % peers : i / experts, expert = by_expert ? i / peers : i % experts;
        runs[peer][expert] = rows.row_range(first, counts.at(peer * experts + expert));
        first += runs[peer][expert].rows;
    }
    if (first != rows.rows) throw std::runtime_error("send_counts does not add up to the rows of gmm_x");
    return runs;
}

size_t ep_position(const Ranks& ranks, size_t rank) {
    const Sizes peers = ranks[rank].group("ep");
    return static_cast<size_t>(std::find(peers.begin(), peers.end(), rank) - peers.begin());
}

// An operand times its scale, if it has one: for each block, or one for the whole tensor.
Matrix scaled(const Rank& rank, const std::string& name) {
    Matrix result = rank.dequantized(name);
    const TensorFile* scale = rank.find(name + "_scale");
    if (scale && scale->shape == Sizes{1}) multiply(result, read_values(*scale));
    return result;
}

void shared_expert(const Rank& rank) {
    if (rank.find("mm_out")) rank.put("mm_out", matmul(scaled(rank, "mm_x"), scaled(rank, "mm_weight")));
}

double activated(const std::string& name, double x) {
    const auto sigmoid = [](double v) { return 1 / (1 + std::exp(-v)); };
    if (name == "none") return x;
    if (name == "relu") return x < 0 ? 0 : x;
    if (name == "silu") return x * sigmoid(x);
    if (name == "fastgelu") return x * sigmoid(1.702 * x);
    // (1 + tanh(v)) / 2 is sigmoid(2v), which loses nothing for negative v.
    if (name == "gelu") return x * sigmoid(2 * std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x));
    throw std::runtime_error("unknown activation " + name);
}

// What the rank's TP peers received for one local expert, each from its own EP peers.
Matrix tokens_of(const Ranks& ranks, const std::vector<Matrix>& codes, const Rank& rank, size_t expert) {
    const bool rows_are_sharded = rank.options.size("shard_type");
    const size_t all_experts = rank.tensor("x1").shape.at(0), local_experts = rank.tensor("x2").shape.at(0);
    Matrix tokens;
    for (size_t source = 0; source < rank.group("ep").size(); ++source) {
        Matrix joined;
        for (size_t shard : rank.group("tp")) {
            const Matrix& sent = codes.at(ranks.at(shard).group("ep").at(source));
            const Matrix part =
                sent.row_block(ep_position(ranks, shard) * local_experts + expert, all_experts);
            rows_are_sharded ? joined.append_rows(part) : joined.append_columns(part);
        }
        tokens.append_rows(joined);
    }
    return tokens;
}

std::string numbered(const std::string& name, size_t index) { return name + "_" + std::to_string(index); }

Matrix group_term(const Rank& rank, size_t group) {
    const Sizes ends = rank.options.sizes("group_list");
    const size_t first = ends.empty() || !group ? 0 : ends.at(group - 1);
    const Matrix left = ends.empty() ? rank.values(numbered("x1", group))
                                     : rank.values("x1_0").row_range(first, ends.at(group) - first);
    Matrix result = matmul(left, rank.values(numbered("x2", group)));
    if (rank.find(numbered("bias", group))) add(result, rank.values(numbered("bias", group)));
    return result;
}

}  // namespace

void grouped_matmul_all_reduce(const Ranks& ranks) {
    const bool one_output = ranks[0].outputs.size() == 1;
    Matrix joined;
    for (size_t group = 0; ranks[0].find(numbered("x2", group)); ++group) {
        Matrix sum = group_term(ranks[0], group);
        for (size_t r = 1; r < ranks.size(); ++r) add(sum, group_term(ranks[r], group));
        if (one_output) {
            joined.append_rows(sum.reshaped(sum.values.size(), 1));
        } else {
            for (const Rank& rank : ranks) write_values(rank.outputs.at(group), sum);
        }
    }
    if (!one_output) return;
    for (const Rank& rank : ranks) write_values(rank.outputs[0], joined);
}

void all_to_all_v_grouped_matmul(const Ranks& ranks) {
    std::vector<Runs> codes, values;
    for (const Rank& source : ranks) {
        codes.push_back(runs_of(source, source.codes("gmm_x"), false));
        values.push_back(runs_of(source, scaled(source, "gmm_x"), false));
    }
    for (size_t r = 0; r < ranks.size(); ++r) {
        const Rank& rank = ranks[r];
        const Matrix weights = scaled(rank, "gmm_weight");
        const size_t experts = rank.tensor("gmm_weight").shape.at(0), position = ep_position(ranks, r);
        Matrix permuted, result;
        for (size_t expert = 0; expert < experts; ++expert) {
            Matrix tokens;
            for (size_t source : rank.group("ep")) {
                permuted.append_rows(codes.at(source).at(position).at(expert));
                tokens.append_rows(values.at(source).at(position).at(expert));
            }
            result.append_rows(matmul(tokens, weights.row_block(expert, experts)));
        }
        rank.put("out", result);
        rank.put_codes("permute_out", permuted);
        shared_expert(rank);
    }
}

void grouped_matmul_all_to_all_v(const Ranks& ranks) {
    std::vector<Matrix> received(ranks.size());
    for (const Rank& source : ranks) {
        const Runs runs = runs_of(source, scaled(source, "gmm_x"), true);
        const Matrix weights = scaled(source, "gmm_weight");
        const Sizes peers = source.group("ep");
        const size_t experts = source.tensor("gmm_weight").shape.at(0);
        for (size_t expert = 0; expert < experts; ++expert) {
            const Matrix weight = weights.row_block(expert, experts);
            for (size_t i = 0; i < peers.size(); ++i)
                received.at(peers[i]).append_rows(matmul(runs[i][expert], weight));
        }
        shared_expert(source);
    }
    for (size_t r = 0; r < ranks.size(); ++r) ranks[r].put("out", received[r]);
}

void all_to_all_all_gather_batch_matmul(const Ranks& ranks) {
    std::vector<Matrix> codes;
    for (const Rank& source : ranks) codes.push_back(source.codes("x1"));
    for (const Rank& rank : ranks) {
        const size_t experts = rank.tensor("x2").shape.at(0);
        const Matrix weights = rank.values("x2");
        Matrix all_tokens, result;
        for (size_t expert = 0; expert < experts; ++expert) {
            const Matrix tokens = tokens_of(ranks, codes, rank, expert);
            Matrix part =
                matmul(decoded(tokens, *rank.tensor("x1").format), weights.row_block(expert, experts));
            if (rank.find("bias")) add(part, rank.values("bias").row_block(expert, experts));
            all_tokens.append_rows(tokens);
            result.append_rows(part);
        }
        rank.put_codes("gather_out", all_tokens);
        rank.put("bmm_out", result);
        const std::string& activation = rank.options.text("activation");
        for (double& each : result.values) each = activated(activation, each);
        rank.put("output", result);
    }
}

void batch_matmul_reduce_scatter_all_to_all(const Ranks& ranks) {
    std::vector<Matrix> lefts, weights, received(ranks.size());
    for (const Rank& rank : ranks) {
        lefts.push_back(rank.values("x1"));
        weights.push_back(rank.values("x2"));
    }
    // An EP group's members ascend, so each rank receives the experts in their order.
    for (size_t r = 0; r < ranks.size(); ++r) {
        const Rank& rank = ranks[r];
        const Sizes peers = rank.group("ep"), shards = rank.group("tp");
        const auto own = static_cast<size_t>(std::find(shards.begin(), shards.end(), r) - shards.begin());
        const size_t experts = rank.tensor("x1").shape.at(0);
        for (size_t expert = 0; expert < experts; ++expert) {
            const auto term = [&](size_t shard) {
                return matmul(lefts.at(shard).row_block(expert, experts),
                              weights.at(shard).row_block(expert, experts));
            };
            Matrix sum = term(shards.at(0));
            for (size_t i = 1; i < shards.size(); ++i) add(sum, term(shards[i]));
            for (size_t i = 0; i < peers.size(); ++i) {
                const Matrix tokens = sum.row_block(i, peers.size());
                Matrix part = rank.options.size("shard_type") ? tokens.row_block(own, shards.size())
                                                              : tokens.column_block(own, shards.size());
                if (rank.find("bias")) add(part, rank.values("bias").row_block(expert, experts));
                received.at(peers[i]).append_rows(part);
            }
        }
    }
    for (size_t r = 0; r < ranks.size(); ++r) ranks[r].put("output", received[r]);
}

}  // namespace mc2
