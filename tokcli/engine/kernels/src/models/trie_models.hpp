// The models that look pieces up in a trie. Each equals `tokenize` of its namesake in engine/models.
#pragma once

#include <cmath>

#include "models/model.hpp"
#include "models/sure_paths.hpp"

namespace tokcli {

// Looks each word up whole.
class WordLevel : public Model {
 public:
  WordLevel(const Entries& pieces, u32 unk_id) : Model(unk_id, {}), trie_(pieces) {}

  void encode(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace&) const override {
    u32 id = trie_.find(word, end);
    ids.push_back(id == kNone ? require_unk_id() : id);
  }

  void tokenize(const u8* word, const u8* end, Buffer<u32>& ids, Places places, ModelSpace& space) const override {
    encode(word, end, ids, space);
    places.add(word, end);
  }

 private:
  Trie trie_;
};

// Takes the longest piece that fits, again and again.
class WordPiece : public Model {
 public:
  WordPiece(const Entries& pieces, u32 unk_id, std::string_view prefix, u64 max_word_length)
      : Model(unk_id, {}), trie_(pieces), continuing_(trie_.node_after(prefix)), max_word_length_(max_word_length) {}

  void encode(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace&) const override {
    split(word, end, ids, NoPlaces());
  }

  void tokenize(const u8* word, const u8* end, Buffer<u32>& ids, Places places, ModelSpace&) const override {
    split(word, end, ids, places);
  }

 private:
  void split(const u8* word, const u8* end, Buffer<u32>& ids, auto places) const {
    size_t first = ids.size();
    if (!is_too_long(word, end) && match(word, end, ids, places)) return;
    places.drop_last(ids.size() - first);
    ids.resize(first);
    ids.push_back(require_unk_id());
    places.add(word, end);
  }

  bool is_too_long(const u8* at, const u8* end) const {
    if (static_cast<u64>(end - at) <= max_word_length_) return false;
    for (u64 length = 0; at < end && length < max_word_length_; ++length) at += decode(at, end).size;
    return at < end;
  }

  bool match(const u8* at, const u8* end, Buffer<u32>& ids, auto places) const {
    for (u32 node = Trie::kRoot; at < end; node = continuing_) {
      Trie::Match piece = node == kNone ? Trie::Match{} : trie_.longest(node, at, end);
      if (!piece.end) return false;
      ids.push_back(piece.value);
      places.add(at, piece.end);
      at = piece.end;
    }
    return true;
  }

  Trie trie_;
  u32 continuing_;
  u64 max_word_length_;
};

// Finds the split with the highest total score, by Viterbi's algorithm.
class Unigram : public Model {
 public:
  Unigram(const Entries& pieces, std::vector<double> scores, double unk_score, u32 unk_id, std::vector<u32> byte_ids,
          bool is_single_precision)
      : Model(unk_id, std::move(byte_ids)),
        trie_(pieces),
        scores_(std::move(scores)),
        unk_score_(unk_score),
        is_single_precision_(is_single_precision) {
    for (auto [piece, id] : pieces) {
      require(id < scores_.size(), "a piece with no score");
      longest_ = std::max(longest_, piece.size());
      has_words_ &= piece.find(SurePaths::kMarker, 1) == piece.npos;
      largest_score_ = std::max(largest_score_, std::abs(scores_[id]));
    }
    const u32 marker =
        trie_.find(bytes_of(SurePaths::kMarker), bytes_of(SurePaths::kMarker) + SurePaths::kMarker.size());
    has_words_ &= is_single_precision && marker != kNone && marker != unk_id;
    has_words_ &= largest_score_ < kResetTotal;
    if (has_words_) {
      for (const double score : scores_) single_scores_.push_back(static_cast<float>(score));
      for (auto [piece, id] : pieces) has_words_ &= single_scores_[id] == scores_[id];
    }
  }

  void encode(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace& space) const override {
    if (has_words_ && end - word >= kLeastCached) return search_by_words(view_of(word, end), ids, space);
    search(word, end, ids, NoPlaces(), space);
  }

  void tokenize(const u8* word, const u8* end, Buffer<u32>& ids, Places places, ModelSpace& space) const override {
    search(word, end, ids, places, space);
  }

 private:
  static constexpr double kResetTotal = 100000;
  static constexpr size_t kStretch = 2048;
  static constexpr std::ptrdiff_t kLeastCached = 32;

  // No piece and no run of unknowns spans the start of a word, so a word needs only the total before it.
  void search_by_words(std::string_view text, Buffer<u32>& ids, ModelSpace& space) const {
    WordCache& table = sure_paths_.table();
    const u8* const start = bytes_of(text);
    const size_t first_marker = std::min(text.find(SurePaths::kMarker), text.size());
    float total = static_cast<float>(search(start, start + first_marker, ids, NoPlaces(), space));
    SurePaths::Words words(text.substr(first_marker));
    for (size_t rounds = 1; !words.is_over(); ++rounds) {
      if (rounds % (kPollMask / SurePaths::Words::kMost) == 0) space.poll();
      for (const auto& [word, key] : words.next(table)) {
        if (!take_usual(table.lines().home(key.hash())->likeliest(key), key, total, ids)) {
          total = take_unusual(word, key, total, table, ids, space);
        }
      }
    }
  }

  // A usual word is at its first place in the table, and has so few ids that they and its limit fill one slot.
  TOKCLI_INLINE bool take_usual(const WordCache::Slot& home, WordKey key, float& total, Buffer<u32>& ids) const {
    constexpr size_t kMostIds = WordCache::kInline - 1;
    const u64 count = home.count_for(key) - 1;
    if (key.is_long() || count - 1 >= kMostIds || !(std::abs(total) < std::bit_cast<float>(home.ids[0]))) return false;
    u32* const out = ids.room(kMostIds);
    // The spare places hold the id 0 and add nothing. A loop of the true length would be mispredicted.
    for (size_t at = 0; at < kMostIds; ++at) {
      out[at] = home.ids[at + 1];
      total += std::bit_cast<float>(std::bit_cast<u32>(single_scores_[out[at]]) & -u32{at < count});
    }
    ids.set_end(out + count);
    return true;
  }

  // This returns the total after the word.
  float take_unusual(std::string_view word, WordKey key, float total, WordCache& table, Buffer<u32>& ids,
                     ModelSpace& space) const {
    std::array<u32, SurePaths::kLongest> room;
    auto path = SurePaths::find(table, key, word);
    if (!path && word.size() <= SurePaths::kLongest) {
      path = sure_path(word, room);
      SurePaths::add(table, key, word, *path);
    }
    if (!path || !(std::abs(total) < path->largest_total)) {
      return static_cast<float>(search(bytes_of(word), bytes_of(word) + word.size(), ids, NoPlaces(), space, total));
    }
    for (const u32 id : path->ids) {
      ids.push_back(id);
      total += single_scores_[id];
    }
    return total;
  }

  // This searches one word with no rounding to speak of, and notes by how much each step of the best path wins.
  SurePaths::Path sure_path(std::string_view word, std::span<u32> room) const {
    struct Node {
      double best, second;
      u32 id, start;
    };
    std::array<Node, SurePaths::kLongest + 1> nodes;
    std::fill_n(nodes.begin(), word.size() + 1, Node{-HUGE_VAL, -HUGE_VAL, kNone, 0});
    nodes[0].best = 0;
    const u8 *const begin = bytes_of(word), *const end = begin + word.size();
    double steps = 0;
    for (const u8* at = begin; at < end; ++steps) {
      const u8* const next = at + decode(at, end).size;
      bool is_known = false;
      auto offer = [&](u32 id, double score, const u8* stop) {
        Node& node = nodes[stop - begin];
        const double total = nodes[at - begin].best + score;
        node.second = std::max(node.second, std::min(node.best, total));
        const u32 wins = -u32{total > node.best};  // It is a mask, since a branch here is a guess.
        node.best = std::max(node.best, total);
        node.id ^= (node.id ^ id) & wins;
        node.start ^= (node.start ^ static_cast<u32>(at - begin)) & wins;
        is_known |= stop == next;
      };
      trie_.for_each_prefix(Trie::kRoot, at, end, [&](u32 id, const u8* stop) { offer(id, scores_[id], stop); });
      if (!is_known) return {-1, {}};
      at = next;
    }
    double lead = HUGE_VAL;
    size_t first = room.size();
    for (size_t at = word.size(); at > 0; at = nodes[at].start) {
      if (nodes[at].id == kNone || nodes[at].id == unk_id_) return {-1, {}};
      lead = std::min(lead, nodes[at].best - nodes[at].second);
      room[--first] = nodes[at].id;
    }
    // Each sum is off by at most one part in 2^24, for both of two rivals. This allows for twice that.
    const double largest = std::min(lead * (1 << 22) / steps, kResetTotal - 1) - steps * largest_score_;
    return {static_cast<float>(std::max(largest, -1.0)), room.subspan(first)};
  }

  // SentencePiece has a whole text as one word. It is searched a stretch at a time, and only the total score is carried
  // on, which decides how later sums are rounded.
  double search(const u8* word, const u8* end, Buffer<u32>& ids, auto places, ModelSpace& space,
                double total = 0) const {
    for (size_t stretches = 1; word < end; ++stretches) {
      if (stretches % (4 * kPollMask / kStretch) == 0) space.poll();
      const u8* const stop = is_single_precision_ ? find_best_paths<float>(word, end, total, space)
                                                  : find_best_paths<double>(word, end, total, space);
      write_best_path(word, stop, space.best, ids, places);
      total = space.best[stop - word].total;
      word = stop;
    }
    return total;
  }

  void write_best_path(const u8* word, const u8* end, const std::vector<ModelSpace::PathEnd>& best, Buffer<u32>& ids,
                       auto places) const {
    size_t first = ids.size();
    // The path is followed from its end, so the ids are written backwards and then turned round.
    for (u32 stop = static_cast<u32>(end - word), start; stop > 0; stop = start) {
      start = best[stop].start;
      if (best[stop].id != unk_id_) {
        ids.push_back(best[stop].id);
        places.add(word + start, word + stop);
        continue;
      }
      while (start > 0 && best[start].id == unk_id_) start = best[start].start;
      size_t run = ids.size();
      if (u32 id = trie_.find(word + start, word + stop); id != kNone) {
        ids.push_back(id);
      } else if (!fall_back(view_of(word + start, word + stop), ids)) {
        ids.push_back(unk_id_);
      }
      std::reverse(&ids[run], ids.end());
      places.add(word + start, word + stop, ids.size() - run);
    }
    std::reverse(&ids[first], ids.end());
    places.reverse_last(ids.size() - first);
  }

  // This returns the end of the word or, past kStretch bytes, a place that neither a piece nor a run of unknowns spans.
  template <class Total>
  const u8* find_best_paths(const u8* word, const u8* end, double first_total, ModelSpace& space) const {
    constexpr ModelSpace::PathEnd kUnreached{0.0, kNone, kNone};
    auto& best = space.best;
    const size_t places = end - word + 1;
    best.assign(std::min(places, kStretch + longest_), kUnreached);
    best[0].total = first_total;
    size_t step = 0;
    const u8* reached = word;
    for (const u8* at = word; at < end;) {
      if ((++step & kPollMask) == 0) space.poll();
      const u32 start = static_cast<u32>(at - word);
      if (start >= kStretch) [[unlikely]] {
        if (reached == at && best[start].id != unk_id_) return at;
        best.resize(std::min(places, start + longest_ + 1), kUnreached);
      }
      if (const double offset = best[start].total; std::is_same_v<Total, float> && std::abs(offset) > kResetTotal) {
        for (auto i = start; i <= reached - word; ++i) best[i].total = static_cast<float>(best[i].total - offset);
      }
      auto offer = [&](u32 id, double score, const u8* stop) {
        auto& known = best[stop - word];
        reached = std::max(reached, stop);
        double total = static_cast<Total>(best[start].total + score);
        if (known.start == kNone || total > known.total) known = {total, id == kNone ? require_unk_id() : id, start};
      };
      const u8* next = at + decode(at, end).size;
      bool is_known = false;
      trie_.for_each_prefix(Trie::kRoot, at, end, [&](u32 id, const u8* stop) {
        is_known |= stop == next;
        offer(id, scores_[id], stop);
      });
      if (!is_known) offer(kNone, unk_score_, next);
      at = next;
    }
    return end;
  }

  Trie trie_;
  std::vector<double> scores_;
  std::vector<float> single_scores_;  // They are there only for the search by words.
  double unk_score_;
  bool is_single_precision_;
  bool has_words_ = true;  // It is set where a text can be searched word by word, through the cache.
  double largest_score_ = 0;
  SurePaths sure_paths_;
  size_t longest_ = 4;  // The longest piece, or else character, has so many bytes.
};

}  // namespace tokcli
