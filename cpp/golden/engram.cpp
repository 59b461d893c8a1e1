// A lookup in a table whose rows are spread over the ranks in equal blocks, and its gradient.
#include "golden/case.h"

namespace mc2 {

void engram_fetch(const Ranks& ranks) {
    Matrix table;
    for (const Rank& owner : ranks) table.append_rows(owner.codes("storage"));
    for (const Rank& rank : ranks) {
        Matrix fetched(0, table.columns);
        for (double id : rank.values("indices").values) {
            const bool in_table = id >= 0 && id < static_cast<double>(table.rows);
            fetched.append_rows(in_table ? table.row_range(static_cast<size_t>(id), 1)
                                         : Matrix(1, table.columns));
        }
        rank.put_codes("fetched", fetched);
    }
}

void engram_fetch_grad(const Ranks& ranks) {
    engram_fetch(ranks);
    std::map<double, Matrix> sums;
    for (const Rank& source : ranks) {
        const Matrix ids = source.values("indices"), gradients = source.values("grad_fetched");
        for (size_t i = 0; i < ids.values.size(); ++i) {
            add(sums.try_emplace(ids.values[i], 1, gradients.columns).first->second,
                gradients.row_range(i, 1));
        }
    }
    const size_t entries = ranks[0].tensor("storage").rows();
    for (size_t r = 0; r < ranks.size(); ++r) {
        const auto first = static_cast<double>(r * entries), end = static_cast<double>((r + 1) * entries);
        Matrix rows, local_ids(1, 0);
        for (auto sum = sums.lower_bound(first); sum != sums.lower_bound(end); ++sum) {
            rows.append_rows(sum->second);
            local_ids.values.push_back(sum->first - first);
        }
        local_ids.columns = rows.rows;
        ranks[r].put("grad_unique", rows);
        ranks[r].put("unique_local_entry", local_ids);
    }
}

}  // namespace mc2
