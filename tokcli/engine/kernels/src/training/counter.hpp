// Documents to word counts. Equal to engine.counter.PythonCounter.
#pragma once

#include "training/word_counts.hpp"

namespace tokcli {

// One for each thread. It counts in a table of its own, which it empties into the shared one now and then.
class Counter {
 public:
  Counter(Stages before_cache, std::shared_ptr<WordCounts> totals)
      : before_cache_(std::move(before_cache)), totals_(std::move(totals)) {}

  void count(const Documents& documents, u64 weight) {
    high_water_.note(documents.data.size());
    block_.load(documents);
    run(before_cache_, block_, [&](std::span<const Piece> pieces) { count_pieces(pieces, weight); });
    if (!high_water_.is_due()) return;
    flush();
    WordTable().swap(recent_);
    block_.release();
    return_freed_memory();
  }

  size_t held() const { return recent_.size(); }

  void flush() {
    totals_->add_all(recent_);
    recent_.clear();
  }

 private:
  static constexpr size_t kTile = 1024;
  // The table then takes 3 MB, and its long words a quarter of one. With half as many, English is 8% slower to count.
  static constexpr size_t kMostRecent = 70'000, kMostLongBytes = 1 << 18;

  void count_pieces(std::span<const Piece> pieces, u64 weight) {
    for (size_t first = 0; first < pieces.size(); first += kTile) {
      const auto tile = pieces.subspan(first, std::min(kTile, pieces.size() - first));
      if (recent_.size() >= kMostRecent || recent_.long_bytes() >= kMostLongBytes) flush();
      // Twice the need keeps most words at their first place.
      recent_.make_room(std::min(recent_.size(), kMostRecent - recent_.size()) + tile.size());
      count_unusual(count_usual(tile, weight), weight);
    }
  }

  // A usual word is short and at its first place in the table. Returns the other pieces.
  TOKCLI_WITH_AVX2 std::span<const Piece> count_usual(std::span<const Piece> tile, u64 weight) {
    Piece* rest = unusual_.data();
    for_each_keyed(tile, block_.text.data(), recent_.slots(),
                   [&](const Piece& piece, WordKey key, WordTable::Slot& home) {
                     if (home.key.high == key.high && home.key.low == key.low) [[likely]] {
                       home.count += weight;
                     } else if (piece.is_text()) {
                       *rest++ = piece;
                     }
                   });
    return {unusual_.data(), rest};
  }

  void count_unusual(std::span<const Piece> pieces, u64 weight) {
    auto word_at = [&](size_t index) { return block_.view(pieces[index]); };
    recent_.for_each_home(pieces.size(), word_at, [&](size_t index, WordKey key, WordTable::Slot* home) {
      recent_.add(key, home, word_at(index), weight);
    });
  }

  Stages before_cache_;
  std::shared_ptr<WordCounts> totals_;
  Block block_;
  HighWater high_water_;
  WordTable recent_;
  std::array<Piece, kTile> unusual_;
};

}  // namespace tokcli
