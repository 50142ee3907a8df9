#pragma once

// Turns plain data into bytes and back. A struct is its members in order, so a new member needs
// nothing here. The bytes mean something only to the build of the engine that wrote them.
//
// Pointers, functions and Graphs are left out, and come back empty.

#include <bit>
#include <boost/pfr/core.hpp>
#include <map>
#include <set>
#include <unordered_map>

#include "importers/script/script.h"

namespace smalti::internal::engine {

/// Either writes the values that it is shown, or fills them in.
class Coder {
 public:
  Coder() = default;
  explicit Coder(std::string_view bytes) : rest_(bytes) {}

  std::string written;

  void code(int64_t& number);
  void code(std::string& text);
  void code(Expr& expr);
  void code(Tensor& tensor);
  void code(const SmallFormat*& format);
  void code(importers::Script& script);
  void code(Graph&) {}
  template <class Target>
  void code(std::shared_ptr<Target>&) {}
  template <class Signature>
  void code(std::function<Signature>&) {}

  template <class Item>
  void code(std::vector<Item>& items) {
    size_t count = items.size();
    code(count);
    items.resize(count);
    for (Item& item : items) code(item);
  }
  template <class Item>
  void code(std::optional<Item>& item) {
    bool isThere = item.has_value();
    code(isThere);
    if (isThere) code(item ? *item : item.emplace());
  }
  template <class First, class Second>
  void code(std::pair<First, Second>& pair) {
    code(pair.first);
    code(pair.second);
  }
  template <class Key, class Item, class Order>
  void code(std::map<Key, Item, Order>& map) {
    codeAsList<std::pair<Key, Item>>(map);
  }
  template <class Key>
  void code(std::set<Key>& set) {
    codeAsList<Key>(set);
  }
  template <class Plain>
  void code(Plain& value) {
    if constexpr (std::is_same_v<Plain, double>) {
      auto bits = std::bit_cast<int64_t>(value);
      code(bits);
      if (rest_) value = std::bit_cast<double>(bits);
    } else if constexpr (std::is_integral_v<Plain> || std::is_enum_v<Plain>) {
      auto number = static_cast<int64_t>(value);
      code(number);
      if (rest_) value = static_cast<Plain>(number);
    } else {
      boost::pfr::for_each_field(value, [&](auto& member) { this->code(member); });
    }
  }

 private:
  template <class Item>
  void codeAsList(auto& collection) {
    std::vector<Item> items(collection.begin(), collection.end());
    code(items);
    if (rest_) collection.insert(items.begin(), items.end());
  }
  std::string_view take(size_t count);

  std::optional<std::string_view> rest_;  ///< If it reads
  // An expression is spelt once, and after that is known by its position.
  std::unordered_map<Expr, size_t> positions_;
  Exprs known_;
};

template <class... Values>
std::string encode(const Values&... values) {
  Coder coder;
  (coder.code(const_cast<Values&>(values)), ...);  // To write changes nothing
  return std::move(coder.written);
}

template <class Value>
Value decode(std::string_view bytes) {
  Value value{};
  Coder(bytes).code(value);
  return value;
}

}  // namespace smalti::internal::engine
