#pragma once

// Smalti's C++ API. smalti/tools.h adds what inspecting and measuring a model takes.
//
//   smalti::Session session(smalti::Model::load("model.onnx"));
//   std::vector<smalti::Tensor> outputs = session.run({smalti::Tensor::read("input.npy")});

#include "smalti/device.h"
#include "smalti/error.h"
#include "smalti/host.h"
#include "smalti/model.h"
#include "smalti/named_tensors.h"
#include "smalti/session.h"
#include "smalti/tensor.h"
#include "smalti/value.h"
#include "smalti/version.h"
