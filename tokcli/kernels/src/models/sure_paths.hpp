// A word cache for SentencePiece's Unigram, whose ids for a word depend on the text before it.
//
// That library adds up a whole text's scores in 32 bits, so the total so far decides how a word's own sums are rounded.
// But rounding can only change the path through a word if another path is nearly as good. So each word is kept with the
// largest total at which its best path is sure to win, and only the other words are searched again.
#pragma once

#include <mutex>
#include <optional>

#include "encoding/word_cache.hpp"

namespace tokcli {

class SurePaths {
 public:
  static constexpr std::string_view kMarker = "\xE2\x96\x81";  // It stands for a space.
  static constexpr size_t kLongest = 64;

  struct Path {
    float largest_total;
    std::span<const u32> ids;
  };

  // Threads share the table. It is made for the first long text, since most programs encode little.
  WordCache& table() const {
    const std::lock_guard locked(lock_);
    if (!table_) table_.emplace(1 << 20);
    return *table_;
  }

  // A word's key leaves out its marker, so that more words fit in a slot.
  static WordKey key_of(std::string_view word, size_t bytes_after) {
    word.remove_prefix(kMarker.size());
    return bytes_after >= 16 ? WordKey::of(bytes_of(word), static_cast<u32>(word.size())) : WordKey::of(word);
  }

  static std::optional<Path> find(const WordCache& table, WordKey key, std::string_view word) {
    const auto found = table.find(key, word);
    return found.empty() ? std::nullopt : std::optional(Path{std::bit_cast<float>(found[0]), found.subspan(1)});
  }

  static void add(WordCache& table, WordKey key, std::string_view word, Path path) {
    std::array<u32, kLongest + 1> record{std::bit_cast<u32>(path.largest_total)};
    std::ranges::copy(path.ids, record.begin() + 1);
    table.add(key, word, std::span(record).first(path.ids.size() + 1));
  }

 private:
  mutable ForkSafeLock lock_;
  mutable std::optional<WordCache> table_;
};

}  // namespace tokcli
