// Reads a rank file as tiktoken writes it, and finds its merges. See formats/ranked.py.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/pair_map.hpp"
#include "base/utf8.hpp"

namespace tokcli {

// The tokens of a rank file, and the merges that make them.
class RankFile {
 public:
  // This is false unless the ranks count up from 0, and each token is made of two earlier ones or is a single byte.
  bool read(std::string_view data) {
    byte_ids_.fill(kNone);
    while (!data.empty()) {
      const size_t space = data.find(' ');
      const std::string rest = ' ' + std::to_string(size()) + '\n';
      if (space == data.npos || !data.substr(space).starts_with(rest) || !add_token(data.substr(0, space)))
        return false;
      data.remove_prefix(space + rest.size());
    }
    return size() <= kMostTokens && std::ranges::count(byte_ids_, kNone) == 0 && find_merges();
  }

  size_t size() const { return ends_.size() - 1; }
  std::string_view token(size_t id) const { return view_of(&bytes_[ends_[id]], &bytes_[ends_[id + 1]]); }

  Buffer<u32> merge_ids;

 private:
  static constexpr size_t kMostTokens = 1 << 24, kLongestBase64 = 4096;

  bool add_token(std::string_view base64) {
    static constexpr auto kValues = [] {
      constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
      std::array<u8, 256> values{};
      values.fill(0xFF);
      for (u8 value = 0; value < kDigits.size(); ++value) values[kDigits[value]] = value;
      return values;
    }();
    if (base64.empty() || base64.size() % 4 || base64.size() > kLongestBase64) return false;
    base64.remove_suffix(base64.ends_with("==") ? 2 : base64.ends_with('='));
    u32 bits = 0, held = 0;
    for (const u8 digit : base64) {
      if (kValues[digit] == 0xFF) return false;
      bits = bits << 6 | kValues[digit];
      if ((held += 6) >= 8) bytes_.push_back(static_cast<u8>(bits >> (held -= 8)));
    }
    ends_.push_back(bytes_.size());
    const std::string_view added = token(size() - 1);
    return added.size() > 1 || std::exchange(byte_ids_[static_cast<u8>(added[0])], size() - 1) == kNone;
  }

  // The merges so far leave a token's bytes in two parts, which its own merge then joins.
  bool find_merges() {
    PairMap<u32> results(size());
    std::vector<u32> parts, ranks;
    auto rank_at = [&](size_t at) {
      const u32* result = results.find(parts[at], parts[at + 1]);
      return result ? *result : kNone;
    };
    for (u32 id = 0; id < size(); ++id) {
      if (token(id).size() == 1) continue;
      parts.clear();
      ranks.clear();
      for (const u8 byte : token(id)) parts.push_back(byte_ids_[byte]);
      for (size_t at = 0; at + 1 < parts.size(); ++at) ranks.push_back(rank_at(at));
      while (parts.size() > 2) {
        const size_t at = std::ranges::min_element(ranks) - ranks.begin();
        if ((parts[at] = ranks[at]) == kNone) return false;
        parts.erase(parts.begin() + at + 1);
        ranks.erase(ranks.begin() + at);
        if (at < ranks.size()) results.prefetch_pair(parts[at], parts[at + 1]);
        if (at > 0) ranks[at - 1] = rank_at(at - 1);
        if (at < ranks.size()) ranks[at] = rank_at(at);
      }
      if (ranks[0] != kNone) return false;  // The token is listed twice.
      results.at(parts[0], parts[1]) = id;
      for (const u32 part : {parts[0], parts[1], id}) merge_ids.push_back(part);
    }
    return true;
  }

  Buffer<u8> bytes_;
  std::vector<size_t> ends_{0};
  std::array<u32, 256> byte_ids_;
};

}  // namespace tokcli
