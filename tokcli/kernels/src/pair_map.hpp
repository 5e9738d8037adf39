// A hash map from two 32-bit numbers to a value, a filter to go before it, and a byte trie built on it.
#pragma once

#include "utf8.hpp"

namespace tokcli {

template <class Value>
class PairMap {
 public:
  struct Slot {
    u64 key;  // zero where the slot is free
    Value value;

    u32 first() const { return ~key >> 32; }
    u32 second() const { return static_cast<u32>(~key); }
  };

  explicit PairMap(size_t expected = 0) : slots_(expected * 2) {}

  Value* find(u32 first, u32 second) const {
    Slot* slot = probe(key_of(first, second));
    return slot->key ? &slot->value : nullptr;
  }

  // A new value is all zeros. The reference lasts until the next call.
  Value& at(u32 first, u32 second) {
    if (count_ * 8 > slots_.size() * 5) grow();
    u64 key = key_of(first, second);
    Slot* slot = probe(key);
    count_ += !slot->key;
    slot->key = key;
    return slot->value;
  }

  void prefetch_pair(u32 first, u32 second) const { prefetch(slots_.home(hash(key_of(first, second)))); }

  template <class Visit>
  void for_each(Visit visit) const {
    for (Slot& slot : slots_) {
      if (slot.key) visit(slot.first(), slot.second(), slot.value);
    }
  }

 private:
  static u64 key_of(u32 first, u32 second) { return ~(u64{first} << 32 | second); }
  static u64 hash(u64 key) {
    key *= 0x9E3779B97F4A7C15;
    return (key ^ key >> 29) * 0xBF58476D1CE4E5B9;
  }

  Slot* probe(u64 key) const {
    Slot* slot = slots_.home(hash(key));
    while (slot->key != key && slot->key) slot = slots_.after(slot);
    return slot;
  }

  void grow() {
    Slots<Slot> old(slots_.size() * 2);
    old.swap(slots_);
    for (const Slot& slot : old) {
      if (slot.key) *probe(slot.key) = slot;
    }
  }

  Slots<Slot> slots_;
  size_t count_ = 0;
};

// Two bits for each pair. It fits in cache where the map does not, and rules out most absent pairs.
class PairFilter {
 public:
  explicit PairFilter(size_t pairs) : words_(pairs / 8) {}

  void add(u32 first, u32 second) { *words_.home(hash(first, second)) |= bits(hash(first, second)); }
  bool may_hold(u32 first, u32 second) const {
    u64 hashed = hash(first, second);
    return (*words_.home(hashed) & bits(hashed)) == bits(hashed);
  }

 private:
  static u64 hash(u32 first, u32 second) { return first * 0x9E3779B97F4A7C15 + second * 0xC2B2AE3D27D4EB4F; }
  static u64 bits(u64 hash) { return u64{1} << (hash >> 58) | u64{1} << (hash >> 52 & 63); }

  Slots<u64> words_;
};

using Entries = std::vector<std::pair<std::string_view, u32>>;

class Trie {
 public:
  static constexpr u32 kRoot = 0;

  struct Match {
    u32 value = kNone;
    const u8* end = nullptr;
  };

  explicit Trie(const Entries& entries) : edges_(entries.size() * 2) {
    u32 nodes = 1;
    for (auto [text, value] : entries) {
      Edge* edge = nullptr;
      for (u8 byte : text) {
        edge = &edges_.at(edge ? edge->node : kRoot, byte);
        if (!edge->node) *edge = {nodes++, kNone};
      }
      if (edge) edge->value = value;
    }
  }

  // Calls `visit(value, end)` for each entry that the text starts with, shortest first.
  template <class Visit>
  void for_each_prefix(u32 node, const u8* at, const u8* end, Visit visit) const {
    for (const Edge* edge; at < end && (edge = edges_.find(node, *at++)); node = edge->node) {
      if (edge->value != kNone) visit(edge->value, at);
    }
  }

  Match longest(u32 node, const u8* at, const u8* end) const {
    Match match;
    for_each_prefix(node, at, end, [&](u32 value, const u8* after) { match = {value, after}; });
    return match;
  }

  u32 find(const u8* at, const u8* end) const {
    Match match = longest(kRoot, at, end);
    return match.end == end ? match.value : kNone;
  }

  // Where the entries that start with `text` go on, or kNone.
  u32 node_after(std::string_view text) const {
    u32 node = kRoot;
    for (u8 byte : text) {
      const Edge* edge = edges_.find(node, byte);
      if (!edge) return kNone;
      node = edge->node;
    }
    return node;
  }

 private:
  struct Edge {
    u32 node;
    u32 value;
  };

  PairMap<Edge> edges_;
};

}  // namespace tokcli
