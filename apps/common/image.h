#pragma once

#include <smalti/model.h>

namespace smalti {

/// What --mean, --std and --resize say.
struct ImageFlags {
  std::vector<double> mean;
  std::vector<double> deviation;
  std::string resize = "stretch";
};

/// By its first bytes, or else by its name, so that a damaged image is reported as one.
bool isImage(const std::string& path);
/// The same, but for the formats that Smalti does not decode.
bool isImageToRead(const std::string& path);

/// An image file as a tensor for `port`, whose channels may come first or last. It is resized to
/// the port. Floats are scaled to 0..1 and normalised, and integers keep the file's levels, but for
/// the 16 bits that uint8 cannot hold.
Tensor readImage(const std::string& path, const Port& port, const ImageFlags& flags);

}  // namespace smalti
