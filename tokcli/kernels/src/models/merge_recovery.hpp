// Equal to kernels.merge_recovery.last_splits.
#pragma once

#include <unordered_map>

#include "base/utf8.hpp"

namespace tokcli {

inline void last_splits(const std::vector<std::string_view>& tokens, std::span<const u32> token_ranks,
                        Buffer<u32>& splits) {
  require(tokens.size() == token_ranks.size(), "a rank for each token");
  std::unordered_map<std::string_view, u32> rank_of(tokens.size());
  for (size_t i = 0; i < tokens.size(); ++i) rank_of[tokens[i]] = token_ranks[i];
  auto starts_character = [](char byte) { return (static_cast<u8>(byte) & 0xC0) != 0x80; };
  std::vector<u32> starts, ranks;  // each part's start and then the end; the rank of each pair of parts
  for (std::string_view token : tokens) {
    auto rank_at = [&](size_t part) {
      auto found = rank_of.find(token.substr(starts[part], starts[part + 2] - starts[part]));
      return found == rank_of.end() ? kNone : found->second;
    };
    starts.clear();
    ranks.clear();
    for (u32 at = 0; at <= token.size(); ++at) {
      if (at == token.size() || starts_character(token[at])) starts.push_back(at);
    }
    for (size_t part = 0; part + 2 < starts.size(); ++part) ranks.push_back(rank_at(part));
    while (ranks.size() > 1) {
      const size_t part = std::ranges::min_element(ranks) - ranks.begin();
      if (ranks[part] == kNone) break;
      starts.erase(starts.begin() + part + 1);
      ranks.erase(ranks.begin() + part);
      if (part > 0) ranks[part - 1] = rank_at(part - 1);
      if (part < ranks.size()) ranks[part] = rank_at(part);
    }
    const std::string_view left = token.substr(0, ranks.size() == 1 ? starts[1] : 0);
    splits.push_back(static_cast<u32>(std::ranges::count_if(left, starts_character)));
  }
}

}  // namespace tokcli
