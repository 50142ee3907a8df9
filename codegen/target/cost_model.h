#pragma once

// The cost model that ranks the schedules of every GPU template. A template only counts what a
// schedule does. A kernel then takes about as long as the slowest of three things: the busiest unit
// of the busiest SM, that SM's tasks one after another with all their waits, and memory.

#include "codegen/target/target.h"

namespace smalti::internal::codegen {

/// What a schedule asks of a GPU. Instructions are counted once for a warp of 32 threads.
struct Work {
  double tasks = 0;        ///< Of consumers, in all blocks
  double warps = 4;        ///< Of one consumer
  double concurrency = 1;  ///< The tasks that an SM can run at once
  double cluster = 1;
  double persistent = 0;  ///< One if a block fetches across its tasks
  double crowded = 0;     ///< One if its tiles leave the assembler few registers

  double steps = 1;
  double ahead = 0;  ///< The steps that are fetched ahead; zero if all of them are
  // In each step:
  double warpgroupMma = 0;  ///< Multiply-adds, times the bytes of an operand
  double warpMma = 0;       ///< Likewise
  double instructions = 0;
  double exponentials = 0;
  double sharedBytes = 0;   ///< Read from shared memory or the L1 cache
  double fetchedBytes = 0;  ///< From the L2 cache
  double tmaLines = 0;      ///< The rows of the tiles that TMA copies
  double copiedBytes = 0;   ///< By the threads themselves
  double gathers = 0;       ///< Loads whose address or value a thread works out

  // In each task's epilogue:
  double epilogueInstructions = 0;
  double epilogueBytes = 0;
  double exchangedBytes = 0;  ///< With the other blocks of split-K

  double kernelBytes = 0;  ///< All that the kernel must read and write
};

/// How fast one SM does those things, in its clock cycles.
struct GpuRates {
  // So many in a cycle:
  double warpgroupMma, warpMma, instructions, sharedBytes, fetchedBytes, epilogueBytes;
  double exchangedBytes;
  double fetchedBytesOfAll;  ///< While every SM fetches
  double memoryBytes;        ///< Its share of the device's memory
  // The instructions for each:
  double exponential, copiedByte, gather, warpOfStep, warpOfTask;
  // Cycles:
  double tmaLine, launch, block, task, exchange, clusterSync;
  double step, tmaStep;  ///< The least that a step takes
  double fetch;          ///< From asking for a tile to having it
  // Fractions:
  double stalls;    ///< Of its time that a warp loses, alone on its scheduler
  double crowding;  ///< More instructions, where registers are few
  double serial;    ///< Of a warp's instructions that its own MMAs do not hide
};

/// Fitted by tests/codegen/cost_model/fit.cpp. Other GPUs are taken to have the same proportions.
extern const GpuRates h100Rates;

/// The time of a kernel on `sms` SMs, in clock cycles.
double cyclesOf(const Work& work, int sms, const GpuRates& rates = h100Rates);

/// The blocks that fit on one SM.
int64_t residentBlocks(const Target& target, int64_t threads, int64_t registersOfThread,
                       int64_t sharedBytes);

/// The fields in order, with commas between them, as `--tune-log` writes them for the fit.
std::string toString(const Work& work);

}  // namespace smalti::internal::codegen
