// Equal to formats.ranked.last_splits.
#pragma once

#include <vector>

#include "base/utf8.hpp"
#include "words/word_key.hpp"

namespace tokcli {

inline void last_splits(const std::vector<std::string_view>& tokens, std::span<const u32> token_ranks,
                        Buffer<u32>& splits) {
  require(tokens.size() == token_ranks.size(), "a rank for each token");
  // A slot holds the lower half of a token's hash above one more than its index, so a miss reads no token.
  Slots<u64> slots(tokens.size() * 2);
  auto slot_of = [&](std::string_view text, u64 hash) {
    u64* slot = slots.home(hash);
    while (*slot && (*slot >> 32 != static_cast<u32>(hash) || tokens[static_cast<u32>(*slot) - 1] != text)) {
      slot = slots.after(slot);
    }
    return slot;
  };
  auto hash_of = [](std::string_view text) { return scramble(WordKey::of(text).hash()); };
  for (size_t i = 0; i < tokens.size(); ++i)
    *slot_of(tokens[i], hash_of(tokens[i])) = hash_of(tokens[i]) << 32 | (i + 1);
  auto starts_character = [](char byte) { return (static_cast<u8>(byte) & 0xC0) != 0x80; };
  std::vector<u32> starts, ranks;  // each part's start and then the end; the rank of each pair of parts
  for (std::string_view token : tokens) {
    auto rank_at = [&](size_t part) {
      const std::string_view text = token.substr(starts[part], starts[part + 2] - starts[part]);
      const u32 number = static_cast<u32>(*slot_of(text, hash_of(text)));
      return number ? token_ranks[number - 1] : kNone;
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
