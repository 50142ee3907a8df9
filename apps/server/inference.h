#pragma once

// KServe v2's inference request and response, with Triton's binary and classification extensions.

#include "messages.h"
#include "served_model.h"

namespace smalti::server {

/// What a request wants back.
struct Wishes {
  struct Output {
    size_t position;  ///< Among the model's
    bool binary = false;
    /// If not zero, this many of the likeliest classes stand in for the scores.
    int64_t classes = 0;
  };

  std::optional<std::string> id;
  std::vector<Output> outputs;
};

struct Inference {
  std::vector<Tensor> inputs;  ///< In the model's order, of its types
  Wishes wishes;
  Clock::duration timeout;
};

/// Throws a Refusal for anything wrong. It drops the request's body.
Inference readInference(Request& request, const ServedModel& model, const Limits& limits);

Response writeInference(const ServedModel& model, const Wishes& wishes, const Outcome& outcome,
                        MemoryBudget::Share& memory);

}  // namespace smalti::server
