// The one way in which an array of numbers or records comes from Python to a kernel.
#pragma once

#include <nanobind/nanobind.h>

#include "base/basics.hpp"

namespace tokcli {

// The elements of any Python buffer that holds Ts, or their bytes. Copy or destroy it only under Python's lock.
template <class T>
struct View : std::span<const T> {
  nanobind::object owner;
};

// This is what signatures call the element. A record gives its name where it is bound.
template <class T>
inline constexpr auto kElementName =
    nanobind::detail::const_name<std::is_signed_v<T>>("int", "uint") + nanobind::detail::const_name<8 * sizeof(T)>();

// `format` is in the notation of Python's struct module.
template <class T>
bool has_elements_of(const Py_buffer& buffer) {
  const std::string_view format = buffer.format, letters = std::is_signed_v<T> ? "hilq" : "HILQ";
  return format == "B" || (std::is_integral_v<T> && buffer.itemsize == sizeof(T) && format.size() == 1 &&
                           letters.find(format) != letters.npos);
}

}  // namespace tokcli

// A buffer of another type, or one that is cut short, scattered or misaligned, makes the call raise TypeError.
template <class T>
struct nanobind::detail::type_caster<tokcli::View<T>> {
  NB_TYPE_CASTER(tokcli::View<T>, const_name("View[") + tokcli::kElementName<T> + const_name("]"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    if (PyBytes_Check(source.ptr())) {  // Most are, and short calls would feel the making of a memoryview.
      return take(borrow(source), PyBytes_AS_STRING(source.ptr()), PyBytes_GET_SIZE(source.ptr()));
    }
    object memory = steal(PyMemoryView_FromObject(source.ptr()));
    if (!memory.is_valid()) {
      PyErr_Clear();
      return false;
    }
    const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(memory.ptr());
    return tokcli::has_elements_of<T>(buffer) && PyBuffer_IsContiguous(&buffer, 'C') &&
           take(std::move(memory), buffer.buf, buffer.len);
  }

 private:
  bool take(object owner, const void* data, size_t size) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(data) % alignof(T) == 0;
    if (size % sizeof(T) || (size && !is_aligned)) return false;
    // An empty buffer may point anywhere.
    value = {{is_aligned ? static_cast<const T*>(data) : nullptr, size / sizeof(T)}, std::move(owner)};
    return true;
  }
};
