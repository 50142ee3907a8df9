#include "engine/runtime/saved/manifest.h"

#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

namespace smalti::internal::engine::saved {
namespace {

using protozero::pbf_reader;
using protozero::pbf_wire_type;
using protozero::pbf_writer;

// Every later release reads these files, so a field keeps its number and its meaning for ever.

void forEachField(Blob& it, const auto& visit) {
  visit(1, it.offset);
  visit(2, it.size);
  visit(3, it.digest);
}

void forEachField(InputShape& it, const auto& visit) {
  visit(1, it.input);
  visit(2, it.low);
  visit(3, it.high);
}

/// 2 and 3 are retired.
void forEachField(Target& it, const auto& visit) {
  visit(1, it.name);
  visit(4, it.summary);
  visit(5, it.machine);
}

/// An entry of a map.
template <class Item>
void forEachField(std::pair<std::string, Item>& it, const auto& visit) {
  visit(1, it.first);
  visit(2, it.second);
}

void forEachField(Manifest& it, const auto& visit) {
  visit(1, it.blobs);
  visit(2, it.model);
  visit(3, it.precision);
  visit(4, it.shapes);
  visit(5, it.build);
  visit(6, it.targets);
  visit(7, it.products);
  visit(8, it.modelDigest);
  visit(9, it.metadata);
  visit(10, it.hasCustomOperators);
  visit(20, it.wideResults);
  visit(21, it.wideNodes);
  visit(22, it.states);
  visit(23, it.notes);
  visit(24, it.generator);
  visit(25, it.release);
  visit(26, it.pins);
  visit(27, it.isCompact);
  visit(28, it.hadSamples);
}

template <class Field>
constexpr bool isMap = requires { typename Field::mapped_type; };
template <class Field>
constexpr bool isList = requires { typename Field::value_type; };

template <class Field>
void write(pbf_writer& message, protozero::pbf_tag_type number, Field& field) {
  if constexpr (std::is_integral_v<Field>) {
    message.add_uint64(number, field);
  } else if constexpr (std::is_same_v<Field, std::string>) {
    message.add_bytes(number, field);
  } else if constexpr (std::is_same_v<Field, std::vector<int64_t>>) {
    message.add_packed_int64(number, field.begin(), field.end());
  } else if constexpr (isMap<Field>) {
    for (std::pair<std::string, typename Field::mapped_type> entry : field)
      write(message, number, entry);
  } else if constexpr (isList<Field>) {
    for (auto& item : field) write(message, number, item);
  } else {
    pbf_writer inner(message, number);
    forEachField(field, [&](auto own, auto& member) { write(inner, own, member); });
  }
}

template <class Message>
void readMessage(pbf_reader bytes, Message& message);

template <class Field>
void read(pbf_reader& message, Field& field) {
  if (message.wire_type() !=
      (std::is_integral_v<Field> ? pbf_wire_type::varint : pbf_wire_type::length_delimited))
    throw protozero::unknown_pbf_wire_type_exception();
  if constexpr (std::is_integral_v<Field>) {
    field = static_cast<Field>(message.get_uint64());
  } else if constexpr (std::is_same_v<Field, std::string>) {
    field = message.get_bytes();
  } else if constexpr (std::is_same_v<Field, std::vector<int64_t>>) {
    for (const int64_t number : message.get_packed_int64()) field.push_back(number);
  } else if constexpr (isMap<Field>) {
    std::pair<std::string, typename Field::mapped_type> entry{};
    read(message, entry);
    field.insert(std::move(entry));
  } else if constexpr (isList<Field>) {
    read(message, field.emplace_back());
  } else {
    readMessage(message.get_message(), field);
  }
}

template <class Message>
void readMessage(pbf_reader bytes, Message& message) {
  while (bytes.next()) {
    const protozero::pbf_tag_type tag = bytes.tag();
    bool isKnown = false;
    forEachField(message, [&](auto number, auto& member) {
      if (number == tag) read(bytes, member);
      isKnown |= number == tag;
    });
    if (!isKnown) bytes.skip();
  }
}

}  // namespace

std::string serialise(const Manifest& manifest) {
  std::string bytes;
  pbf_writer message(bytes);
  forEachField(const_cast<Manifest&>(manifest),  // To write changes nothing
               [&](auto number, auto& member) { write(message, number, member); });
  return bytes;
}

std::optional<Manifest> parseManifest(std::string_view bytes) try {
  Manifest manifest;
  readMessage({bytes.data(), bytes.size()}, manifest);
  return manifest;
} catch (const protozero::exception&) {
  return std::nullopt;
}

}  // namespace smalti::internal::engine::saved
