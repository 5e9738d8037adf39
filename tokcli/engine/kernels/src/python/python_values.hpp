// Python objects to and from the kernels' types. Only this folder knows of Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unordered_set.h>
#include <nanobind/stl/vector.h>

#include "base/trie.hpp"
#include "python/view.hpp"

namespace tokcli {

namespace nb = nanobind;

inline std::string_view view_of(const nb::bytes& data) { return {data.c_str(), data.size()}; }

inline std::string_view view_of(const View<u8>& data) { return view_of(data.data(), data.data() + data.size()); }

inline std::vector<std::string_view> views_of(const nb::list& items) {
  std::vector<std::string_view> views;
  for (nb::handle item : items) views.push_back(view_of(nb::cast<nb::bytes>(item)));
  return views;
}

// The view lasts as long as the string.
inline std::string_view utf8_of(nb::handle text) {
  Py_ssize_t size;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (!data) throw nb::python_error();
  return {data, static_cast<size_t>(size)};
}

// Calls `visit(bytes)` for each key: engine.text.byte_alphabet.unspell of it, or with no alphabet its UTF-8.
template <class Visit>
void for_each_token(const nb::dict& vocab, const std::vector<u32>& alphabet, Visit visit) {
  std::vector<int> byte_of(alphabet.empty() ? 0 : std::min(std::ranges::max(alphabet), kCodePoints) + 1, -1);
  for (size_t byte = 0; byte < alphabet.size(); ++byte) byte_of.at(alphabet[byte]) = static_cast<int>(byte);
  Buffer<u8> text;
  for (auto [token, id] : vocab) {
    if (!PyUnicode_Check(token.ptr())) throw nb::type_error("a token that is not text");
    const Py_ssize_t length = PyUnicode_GET_LENGTH(token.ptr());
    const auto kind = PyUnicode_KIND(token.ptr());
    const void* const points = PyUnicode_DATA(token.ptr());
    u8* out = text.room(length * 4);
    for (Py_ssize_t at = 0; at < length; ++at) {
      const u32 point = PyUnicode_READ(kind, points, at);
      if (point >= byte_of.size() || byte_of[point] < 0) break;
      *out++ = static_cast<u8>(byte_of[point]);
    }
    if (out - text.begin() < length) {
      out = text.begin();
      for (Py_ssize_t at = 0; at < length; ++at) out = write_char(PyUnicode_READ(kind, points, at), out);
    }
    visit(view_of(text.begin(), out));
  }
}

inline Entries entries_of(const nb::dict& pieces) {
  Entries entries;
  entries.reserve(pieces.size());
  for (auto [text, id] : pieces) {
    entries.emplace_back(PyBytes_Check(text.ptr()) ? view_of(nb::borrow<nb::bytes>(text)) : utf8_of(text),
                         nb::cast<u32>(id));
  }
  return entries;
}

// Small jobs keep the interpreter lock: winning it back from another thread can take milliseconds.
template <class Work>
auto unlocked_if_large(size_t bytes, Work work) {
  if (bytes < 4096) return work();
  nb::gil_scoped_release unlocked;
  return work();
}

// This makes new bytes with room for `count` values, which the caller writes at `data`.
template <class T>
nb::bytes blank_bytes(size_t count, T*& data) {
  PyObject* object = PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(count * sizeof(T)));
  if (!object) throw nb::python_error();
  data = reinterpret_cast<T*>(PyBytes_AsString(object));
  return nb::steal<nb::bytes>(object);
}

// This makes new bytes, which `fill(T*)` writes.
template <class T, class Fill>
nb::bytes filled_bytes(size_t count, Fill fill) {
  T* data = nullptr;
  nb::bytes result = blank_bytes(count, data);
  unlocked_if_large(count * sizeof(T) / 64, [&] { fill(data); });
  return result;
}

template <class T>
nb::bytes to_bytes(const Buffer<T>& buffer) {
  return filled_bytes<T>(buffer.size(), [&](T* data) { std::copy_n(buffer.data(), buffer.size(), data); });
}

template <class T>
nb::bytes to_bytes(std::span<const T> values) {
  return filled_bytes<T>(values.size(), [&](T* data) { std::copy_n(values.data(), values.size(), data); });
}

inline PyObject* checked(PyObject* object) { return object ? object : throw nb::python_error(); }

// Each id's object is made once and kept, since making and freeing them would take longer than encoding does. The
// interpreter lock guards the table.
constexpr u32 kKeptInts = 1 << 19;
inline PyObject* kept_ints[kKeptInts];

// This gives a new reference.
inline PyObject* new_int(u32 value) {
  if (value >= kKeptInts) return checked(PyLong_FromUnsignedLong(value));
  if (!kept_ints[value]) kept_ints[value] = checked(PyLong_FromUnsignedLong(value));
  return Py_NewRef(kept_ints[value]);
}

// `item(index)` gives a new reference.
template <class Item>
nb::list list_of(size_t size, Item item) {
  auto list = nb::steal<nb::list>(checked(PyList_New(static_cast<Py_ssize_t>(size))));
  for (size_t at = 0; at < size; ++at) PyList_SET_ITEM(list.ptr(), at, item(at));
  return list;
}

inline nb::list to_list(std::span<const u32> ids) {
  constexpr size_t kAhead = 24;
  return list_of(ids.size(), [&](size_t at) {
    if (at + 2 * kAhead < ids.size()) {
      prefetch(&kept_ints[ids[at + 2 * kAhead] % kKeptInts]);
      prefetch(kept_ints[ids[at + kAhead] % kKeptInts]);
    }
    return new_int(ids[at]);
  });
}

inline void raise_if_interrupted() {
  nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals()) throw nb::python_error();
}

// Equal to engine.kernels.model_tables.resolve_merges.
inline nb::bytes resolve_merges(const nb::dict& vocab, const nb::list& merges, size_t prefix_size) {
  Buffer<u32> ids;
  auto add = [&](const nb::object& token) {
    if (!token.is_valid()) throw nb::python_error();
    PyObject* id = PyDict_GetItemWithError(vocab.ptr(), token.ptr());
    if (id) ids.push_back(nb::cast<u32>(nb::handle(id)));
    return id != nullptr;
  };
  for (nb::handle merge : merges) {
    nb::object left, right;
    if (PyUnicode_Check(merge.ptr())) {
      Py_ssize_t size = PyUnicode_GetLength(merge.ptr());
      Py_ssize_t space = PyUnicode_FindChar(merge.ptr(), ' ', 0, size, 1);
      if (space < 0 || PyUnicode_FindChar(merge.ptr(), ' ', space + 1, size, 1) >= 0) break;
      left = nb::steal(PyUnicode_Substring(merge.ptr(), 0, space));
      right = nb::steal(PyUnicode_Substring(merge.ptr(), space + 1, size));
    } else if (PyList_Check(merge.ptr()) && PyList_Size(merge.ptr()) == 2) {
      left = nb::borrow(PyList_GetItem(merge.ptr(), 0));
      right = nb::borrow(PyList_GetItem(merge.ptr(), 1));
      if (!PyUnicode_Check(left.ptr()) || !PyUnicode_Check(right.ptr())) break;
    } else {
      break;
    }
    if (!add(left) || !add(right)) break;
    nb::object tail = nb::steal(PyUnicode_Substring(right.ptr(), prefix_size, PyUnicode_GetLength(right.ptr())));
    if (!tail.is_valid()) throw nb::python_error();
    if (!add(nb::steal(PyUnicode_Concat(left.ptr(), tail.ptr())))) break;
  }
  ids.resize(ids.size() / 3 * 3);
  return to_bytes(ids);
}

}  // namespace tokcli
