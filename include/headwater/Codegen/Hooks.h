// Functions that a GPU kernel may declare and call. Back ends define them.

#ifndef HEADWATER_CODEGEN_HOOKS_H
#define HEADWATER_CODEGEN_HOOKS_H

#include "llvm/ADT/StringRef.h"

namespace headwater::codegen {

/// () -> i32: the thread's number in its block.
inline constexpr llvm::StringLiteral kThreadId = "headwater.thread_id";
/// () -> (): waits for all threads of the block.
inline constexpr llvm::StringLiteral kBarrier = "headwater.barrier";
/// (i32 number, i32 threads) -> (): waits for that many threads, in whole
/// warps, that give the same number from 1 to 15. A back end may wait for the
/// whole block instead, so all threads must come here equally often.
inline constexpr llvm::StringLiteral kPartialBarrier =
    "headwater.partial_barrier";
/// (i32 value, i32 mask) -> i32: the value of lane `lane ^ mask`. All 32 lanes
/// of a warp call it together.
inline constexpr llvm::StringLiteral kShuffleXor = "headwater.shuffle_xor";
/// (i32 value) -> (): has no effect, but the load that gives the value has
/// ended when it returns.
inline constexpr llvm::StringLiteral kAwait = "headwater.await";

} // namespace headwater::codegen

#endif // HEADWATER_CODEGEN_HOOKS_H
