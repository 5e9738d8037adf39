// A hash map from two 32-bit numbers to a value.
#pragma once

#include "base/slots.hpp"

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

  void clear() {
    std::ranges::fill(slots_, Slot{});
    count_ = 0;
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

}  // namespace tokcli
