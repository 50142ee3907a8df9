#pragma once

// Makes one kernel of two, where that is right. Whether it is faster, and whether the target has a
// template for it, is for the caller to say. The two must already have the same buffers: see
// adoptBuffers.

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// `first` with a matmul as its sequel, which keeps the axes `rows` and sums over `columns`.
/// Nothing unless the matmul reads each result of `first` exactly where it was stored.
std::optional<codegen::Kernel> withProductAfter(codegen::Kernel first, const Exprs& rows,
                                                const Exprs& columns,
                                                const codegen::Kernel& product);

/// The same for a Conv, and Reductions that only sum each plane of one of its outputs.
std::optional<codegen::Kernel> withPooling(codegen::Kernel conv, const codegen::Kernel& pooling);

/// `kernel` after a matmul whose one output is a matrix of `rows` by `columns`, and which no other
/// kernel reads. Nothing unless `read` is the kernel's only load of that.
std::optional<codegen::Kernel> withPrequel(const codegen::Kernel& product, const Exprs& rows,
                                           const Exprs& columns, codegen::Kernel kernel,
                                           const Expr& read);

/// The output axis of each window.
Exprs pixelsOf(const Conv& conv);

/// The axes of a Conv's input, with the channel last.
Exprs imageOf(const Conv& conv);

/// Its input, if that is a plain load of an image in that order, with so many channels.
Expr imageLoadOf(const Conv& conv, const Expr& channels);

}  // namespace smalti::internal::engine
