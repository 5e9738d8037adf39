// Equal to engine.models.bpe.Bpe.tokenize of the word as ByteLevel spells it.
//
// Two bytes, or a character of three, start as one symbol wherever the result is sure to be the same. While such a unit
// is unfinished, one of its own merges is on offer, so no merge of a higher rank than its last can happen. If every
// merge that could take a part of it across either edge has a higher rank, and so does every merge that takes the
// whole, then nothing can tell when it was finished.
#pragma once

#include "models/bpe.hpp"

namespace tokcli {

// The units, and the least ranks that could break them. kNone stands for no rank.
struct ByteUnits {
  struct Unit {
    u32 rank, id;  // of its last merge
  };
  // This is for two neighbouring bytes. The merges between them may take a part of a unit on either side.
  struct Junction {
    Unit pair;
    u32 into_right, into_left;
  };

  static constexpr Junction kEdge{{kNone, kNone}, kNone, kNone};

  static bool is_character(u32 bytes) { return (bytes & 0xC0C0F0) == 0x8080E0; }
  static u32 point_of(u32 bytes) { return (bytes & 0x0F) << 12 | (bytes >> 2 & 0xFC0) | (bytes >> 16 & 0x3F); }

  void fill(std::span<const u32> merges, const MergeRanks& ranks, const std::array<u32, 256>& byte_ids) {
    junctions.fill(kEdge);
    characters.fill(kEdge.pair);
    const std::vector<Token> tokens = tokens_of(merges, byte_ids);
    if (tokens.empty()) return;
    for (u32 rank = 0; rank < merges.size() / 3; ++rank) {
      const Token &left = tokens[merges[3 * rank]], &right = tokens[merges[3 * rank + 1]];
      if (!left.size || !right.size) continue;
      Junction& junction = junctions[left.last | (right.head & 0xFF) << 8];
      if (right.size == 1 || (right.size == 2 && is_character(right.head | 0x800000))) {
        junction.into_right = std::min(junction.into_right, rank);
      }
      if (left.size == 1 || (left.size == 2 && is_character(left.head << 8 | 0xE0))) {
        junction.into_left = std::min(junction.into_left, rank);
      }
    }
    auto merged = [&](Unit left, Unit right) -> Unit {
      const u32 rank = ranks.find(left.id, right.id);
      if (rank == ranks.none()) return kEdge.pair;
      return {std::max({rank, left.rank, right.rank}), ranks.result(rank)};
    };
    auto if_used_later = [&](Unit unit) {
      return unit.rank != kNone && unit.rank < tokens.at(unit.id).first_use ? unit : kEdge.pair;
    };
    for (const Token& token : tokens) {
      auto byte = [&](int at) { return Unit{0, byte_ids[token.head >> 8 * at & 0xFF]}; };
      if (token.size == 2) junctions[token.head].pair = if_used_later(merged(byte(0), byte(1)));
      if (token.size != 3 || !is_character(token.head)) continue;
      const Unit first = merged(byte(0), byte(1)), second = merged(byte(1), byte(2));
      if (first.rank == second.rank) continue;
      characters[point_of(token.head)] =
          if_used_later(first.rank < second.rank ? merged(first, byte(2)) : merged(byte(0), second));
    }
  }

  std::array<Junction, 1 << 16> junctions;  // by the two bytes as they lie in memory
  std::array<Unit, 1 << 16> characters;

 private:
  static constexpr u32 kMostIds = 1 << 24;

  struct Token {
    u32 head = 0;           // its first three bytes
    u8 last = 0, size = 0;  // The size is 4 for any longer one, and 0 if no merges make it.
    u32 first_use = kNone;
  };

  // This is empty if the ids are too many, or if one has two spellings.
  static std::vector<Token> tokens_of(std::span<const u32> merges, const std::array<u32, 256>& byte_ids) {
    const u32 largest = std::max(merges.empty() ? 0 : std::ranges::max(merges), std::ranges::max(byte_ids));
    if (largest >= kMostIds) return {};
    std::vector<Token> tokens(largest + 1);
    bool is_sound = true, has_grown = true, is_waiting = true;
    auto spell = [&](Token& token, u32 head, u8 last, u8 size) {
      is_sound &= !token.size || (token.head == head && token.last == last && token.size == size);
      has_grown |= !token.size;
      token = {head, last, size, token.first_use};
    };
    for (u32 byte = 0; byte < 256; ++byte) spell(tokens[byte_ids[byte]], byte, static_cast<u8>(byte), 1);
    // In a list that is out of order, a merge waits for a later one.
    for (int pass = 0; std::exchange(has_grown, false) && std::exchange(is_waiting, false); ++pass) {
      if (pass == 16) return {};
      for (u32 rank = 0; rank < merges.size() / 3; ++rank) {
        Token &left = tokens[merges[3 * rank]], &right = tokens[merges[3 * rank + 1]];
        for (Token* part : {&left, &right}) part->first_use = std::min(part->first_use, rank);
        is_waiting |= !left.size || !right.size;
        if (!left.size || !right.size) continue;
        const u32 head = (left.head | right.head << 8 * std::min<u32>(left.size, 3)) & 0xFFFFFF;
        spell(tokens[merges[3 * rank + 2]], head, right.last, static_cast<u8>(std::min(left.size + right.size, 4)));
      }
    }
    return is_sound ? tokens : std::vector<Token>();
  }
};

// Merges a word's bytes with no spelling in between. The model has a token for every byte, and no affixes.
class ByteBpe : public Model {
 public:
  // `units` has to outlive it. A word among `whole_words` skips the merges.
  ByteBpe(std::shared_ptr<const Bpe> model, const std::array<u32, 256>& byte_ids, const ByteUnits& units,
          const Entries& whole_words)
      : Model(kNone, {}), model_(std::move(model)), ids_(byte_ids), units_(units), whole_words_(whole_words) {}

  void encode(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace& space) const override {
    encode_in_steps(word, end, ids, space);
  }

  void tokenize(const u8*, const u8*, Buffer<u32>&, Places, ModelSpace&) const override {
    throw std::invalid_argument("a model that keeps no places");
  }

  // The word has four readable bytes after it.
  void begin(const u8* word, const u8* end, Buffer<u32>& ids, ModelSpace& space) const override {
    if (const u32 id = whole_words_.find(word, end); id != kNone) return ids.push_back(id);
    const size_t first = ids.size();
    ids.set_end(spell(word, end, ids.room(end - word)));
    model_->begin_merging(ids, first, ids.size(), space);
  }

  void finish(Buffer<u32>& ids, ModelSpace& space) const override { model_->finish(ids, space); }

 private:
  TOKCLI_WITH_AVX2 u32* spell(const u8* at, const u8* end, u32* out) const {
    // The junction before this byte.
    auto junction = [&](const u8* byte) {
      const auto* const inner = &units_.junctions[load<u16>(byte - 1)];
      return std::array{&ByteUnits::kEdge, inner}[byte < end];
    };
    const ByteUnits::Junction *before = &ByteUnits::kEdge, *within = junction(at + 1);
    for (u32 is_taken = false; at < end;) {
      if (const u32 bytes = load<u32>(at); ByteUnits::is_character(bytes) && end - at >= 3) {
        const ByteUnits::Unit character = units_.characters[ByteUnits::point_of(bytes)];
        if (const auto* after = junction(at + 3); character.rank < std::min(before->into_right, after->into_left)) {
          *out++ = character.id;
          before = after;
          within = junction((at += 3) + 1);
          continue;
        }
      }
      // Whether a pair is sure cannot be predicted, so this has no branch.
      const auto* const after = junction(at + 2);
      const u32 is_pair = within->pair.rank < std::min(before->into_right, after->into_left), single = ids_[*at++];
      *out = single ^ ((single ^ within->pair.id) & -is_pair);
      out += 1 - std::exchange(is_taken, is_pair);
      before = std::exchange(within, after);
    }
    return out;
  }

  std::shared_ptr<const Bpe> model_;
  std::array<u32, 256> ids_;
  const ByteUnits& units_;
  Trie whole_words_;
};

}  // namespace tokcli
