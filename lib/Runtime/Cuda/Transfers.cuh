// Hopper's copy engine, which moves boxes of a matrix to and from tiles, and
// the barriers in shared memory that say when it has.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_TRANSFERS_CUH
#define HEADWATER_LIB_RUNTIME_CUDA_TRANSFERS_CUH

#include "Tiles.cuh"

namespace headwater::cuda {

/// A round ends once enough threads have arrived, and all the bytes that they
/// announced.
struct Barrier {
  static constexpr int kBytes = 8;

  /// In shared memory.
  uint32_t address;

  MEMBER Barrier operator+(int count) const {
    return {address + count * kBytes};
  }

  MEMBER void start(int threads) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address),
                 "r"(threads)
                 : "memory");
  }

  MEMBER void announce(int bytes) const {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
        "r"(bytes)
        : "memory");
  }

  /// Arrives at this barrier's twin in a block of the cluster.
  MEMBER void arriveAt(int block) const {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  /// Waits for the end of the current round or of the one before. Rounds count
  /// from 0, and round -1 is over from the start.
  MEMBER void await(uint32_t round) const {
    asm volatile("{ .reg .pred over; again: "
                 "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; "
                 "@!over bra again; }" ::"r"(address),
                 "r"(round % 2)
                 : "memory");
  }
};

/// Lets the whole cluster see the barriers that have been started.
DEVICE void publishBarriers() {
  asm volatile("fence.mbarrier_init.release.cluster; "
               "barrier.cluster.arrive; barrier.cluster.wait;" ::
                   : "memory");
}

DEVICE void prefetchMap(const MatrixMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Starts to load the box at a row and a column. What lies outside the matrix
/// is zero.
DEVICE void loadBox(Tile tile, const MatrixMap &map, int row, int column,
                    Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global"
      ".mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          tile.address),
      "l"(&map), "r"(column), "r"(row), "r"(done.address)
      : "memory");
}

/// The same into each block of a cluster of two.
DEVICE void loadBoxForBoth(Tile tile, const MatrixMap &map, int row, int column,
                           Barrier done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global"
               ".mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(tile.address),
               "l"(&map), "r"(column), "r"(row), "r"(done.address),
               "h"(uint16_t{3})
               : "memory");
}

/// Lets the copy engine see what this thread has written to tiles.
DEVICE void publishTiles() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Starts to store as much of a box as lies inside the matrix.
DEVICE void storeBox(const MatrixMap &map, int row, int column, Tile tile) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group "
               "[%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;" ::"l"(&map),
               "r"(column), "r"(row), "r"(tile.address)
               : "memory");
}

/// Waits until this thread's stores need their tiles no longer.
DEVICE void awaitStores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_TRANSFERS_CUH
