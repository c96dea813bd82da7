// Tiles of 64 x 64 halves in shared memory, and their products by Hopper's
// tensor cores. Four warps multiply together, as a group.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_TILES_CUH
#define HEADWATER_LIB_RUNTIME_CUDA_TILES_CUH

#include "Strips.cuh"

namespace headwater::cuda {

inline constexpr int kGroupThreads = 4 * kWarpSize;

/// Sixteen bytes.
using Vector = uint32_t __attribute__((ext_vector_type(4)));
using Floats = float __attribute__((ext_vector_type(4)));

/// The rows of a tile are adjacent, and each has eight vectors. These change
/// places by the row's number, which spreads a column over the banks.
struct Tile {
  static constexpr int kRowBytes = kTile * sizeof(uint16_t);

  /// In shared memory; a multiple of 1024.
  uint32_t address;

  /// The tile that lies `count` tiles further.
  MEMBER Tile operator+(int count) const {
    return {address + count * kTileBytes};
  }

  MEMBER uint32_t locate(unsigned row, unsigned vector) const {
    return address + row * kRowBytes + (vector ^ row % 8) * sizeof(Vector);
  }

  /// The tensor cores' name for what starts at a row and a column.
  MEMBER uint64_t describe(int row, int column) const {
    constexpr uint64_t kEightRows = 8 * kRowBytes / sizeof(Vector),
                       kSwizzled = 1;
    uint32_t start =
        address / sizeof(Vector) +
        (row * kRowBytes + column * sizeof(uint16_t)) / sizeof(Vector);
    return (kSwizzled << 30 | kEightRows) << 32 |
           (start + uint32_t{kEightRows << 16});
  }
};

/// The rows that one head has of one sequence.
struct Rows {
  uint16_t *first;
  int64_t stride;
  int count, size;

  MEMBER bool has(int row, int vector) const {
    return row < count && 8 * vector < size;
  }
  MEMBER Vector &at(uint32_t start, uint32_t row, uint32_t vector) const {
    return reinterpret_cast<Vector *>(
        first)[(start + row) * static_cast<uint32_t>(stride >> 3) + vector];
  }
};

/// The start of the shared memory that the launch asked for.
DEVICE Tile getFirstTile() {
  extern __attribute__((shared, aligned(1024))) char memory[];
  using Shared = const __attribute__((address_space(3))) char *;
  return {static_cast<uint32_t>(reinterpret_cast<uint64_t>((Shared)memory))};
}

/// The same outside of a cluster: it follows what the system reserves. As a
/// constant, it takes no register for each tile that is derived from it.
DEVICE Tile getFixedFirstTile() { return {1024}; }

DEVICE void checkFirstTile() {
  if (getFirstTile().address != getFixedFirstTile().address)
    __builtin_trap();
}

/// Tells the compiler that all threads of a warp have this value.
DEVICE int agree(int value) {
  return __nvvm_shfl_sync_idx_i32(~0U, value, 0, kWarpSize - 1);
}

/// Lets a kernel be launched before the one in front of it has ended.
DEVICE void awaitEarlierKernel() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::
                   : "memory");
}

DEVICE int getGroup() { return agree(getThreadInBlock() / kGroupThreads); }

/// A barrier for one group. The block's has the number 0.
DEVICE void meetInGroup(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kGroupThreads) : "memory");
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

/// Starts to copy a vector to shared memory, or zeros unless it `exists`.
DEVICE void fetchVector(uint32_t target, const void *source, bool exists) {
  asm volatile(
      "{ .reg .pred lacks; setp.eq.u32 lacks, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, lacks; }" ::"r"(target),
      "l"(source), "r"(uint32_t{exists})
      : "memory");
}

/// The whole block starts to copy the rows from `first` on, and fills up the
/// tile with zeros.
DEVICE void fetch(Tile tile, const Rows &rows, int first) {
  constexpr int kRowsAtOnce = kTiledThreads / 8;
  int row = getThreadInBlock() / 8, vector = getThreadInBlock() % 8;
#pragma unroll
  for (int step = 0; step < kTile; step += kRowsAtOnce)
    fetchVector(tile.locate(row, vector) + step * Tile::kRowBytes,
                &rows.at(first + step, row, vector),
                rows.has(first + row + step, vector));
}

DEVICE void commitFetches() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Lets the tensor cores see all that the block has kept, and all but the last
/// `Later` commits of what it fetches.
template <int Later = 0>
DEVICE void awaitTiles() {
  asm volatile(
      "cp.async.wait_group %0; fence.proxy.async.shared::cta;" ::"n"(Later)
      : "memory");
  __syncthreads();
}

template <typename T>
DEVICE T loadShared(uint32_t address) {
  Vector bits;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "r"(address)
               : "memory");
  return __builtin_bit_cast(T, bits);
}

/// Puts the warp's 16 rows of the 16 columns from `column` on in a tile.
DEVICE void keep(Tile tile, int column, const Squares &squares) {
  uint32_t address =
      tile.locate(getFirstRow() + getLane() % 16, column / 8 + getLane() / 16);
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
          address),
      "r"(squares.pairs[0]), "r"(squares.pairs[1]), "r"(squares.pairs[2]),
      "r"(squares.pairs[3])
      : "memory");
}

/// Where a lane points when a warp's rows are a tile's columns, for the tile's
/// 16 rows from `row` on.
DEVICE uint32_t locateTransposed(Tile tile, int row) {
  return tile.locate(getLane() / 16 * 8 + getLane() % 8,
                     getFirstRow() / 8 + getLane() / 8 % 2) +
         row * Tile::kRowBytes;
}

DEVICE void keepTransposed(Tile tile, int row, const Squares &squares) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], "
               "{%1, %2, %3, %4};" ::"r"(locateTransposed(tile, row)),
               "r"(squares.pairs[0]), "r"(squares.pairs[1]),
               "r"(squares.pairs[2]), "r"(squares.pairs[3])
               : "memory");
}

DEVICE Squares takeTransposed(Tile tile, int row) {
  Squares squares;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 "
               "{%0, %1, %2, %3}, [%4];"
               : "=r"(squares.pairs[0]), "=r"(squares.pairs[1]),
                 "=r"(squares.pairs[2]), "=r"(squares.pairs[3])
               : "r"(locateTransposed(tile, row))
               : "memory");
  return squares;
}

/// Stores a group's strips as the rows from `first` on, by way of a spare tile.
/// The factors are for a thread's upper and lower row.
template <FloatType Type, int Columns>
DEVICE void storeRows(const Rows &rows, int first, const Strip<Columns> &strip,
                      Tile spare, float upper, float lower) {
  Strip<kTile> scaled;
  forEachElement<Columns>([&](int part, int i) {
    scaled.parts[part][i] = strip.parts[part][i] * (i < 2 ? upper : lower);
  });
#pragma unroll
  for (int column = 0; column < Columns; column += 16)
    keep(spare, column, packSquares<Type>(scaled, column));
  __nvvm_bar_warp_sync(~0U);
#pragma unroll
  for (int step = 0; step < 16; step += kWarpSize / 8) {
    int row = getFirstRow() + step + getLane() / 8, vector = getLane() % 8;
    auto halves = loadShared<Vector>(spare.locate(row, vector));
    if (rows.has(first + row, vector))
      rows.at(first, row, vector) = halves;
  }
  __nvvm_bar_warp_sync(~0U);
}

DEVICE uint32_t transposeSquare(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// A thread's share of the eight columns from `column` on.
DEVICE Floats *locate(FloatTile &tile, int column) {
  return reinterpret_cast<Floats *>(tile.elements) +
         column / 8 * kGroupThreads + getThreadInBlock() % kGroupThreads;
}

template <int Columns>
DEVICE Strip<Columns> loadStrip(FloatTile &tile, int column) {
  Strip<Columns> strip;
#pragma unroll
  for (int part = 0; part < Columns / 8; ++part) {
    float *own = strip.parts[part];
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(own[0]), "=f"(own[1]), "=f"(own[2]), "=f"(own[3])
                 : "l"(locate(tile, column) + part * kGroupThreads)
                 : "memory");
  }
  return strip;
}

template <int Columns>
DEVICE void storeStrip(FloatTile &tile, const Strip<Columns> &strip) {
#pragma unroll
  for (int part = 0; part < Columns / 8; ++part)
    *locate(tile, 8 * part) = __builtin_bit_cast(Floats, strip.parts[part]);
}

/// Adds atomically.
template <int Columns>
DEVICE void addStrip(FloatTile &tile, int column, const Strip<Columns> &strip) {
#pragma unroll
  for (int part = 0; part < Columns / 8; ++part) {
    const float *own = strip.parts[part];
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                     locate(tile, column) + part * kGroupThreads),
                 "f"(own[0]), "f"(own[1]), "f"(own[2]), "f"(own[3])
                 : "memory");
  }
}

//===----------------------------------------------------------------------===//
// Products
//
// They run beside the threads, from `beginProducts` until `awaitProducts`.
//===----------------------------------------------------------------------===//

/// Keeps the compiler from moving uses of a strip across this point.
template <int Columns>
DEVICE void pin(Strip<Columns> &strip) {
  forEachElement<Columns>([&](int part, int i) {
    asm volatile("" : "+f"(strip.parts[part][i])::"memory");
  });
}

template <typename... Strips>
DEVICE void beginProducts(Strips &...sums) {
  (pin(sums), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <typename... Strips>
DEVICE void awaitProducts(Strips &...sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (pin(sums), ...);
}

/// Waits for all products but those of the last commit.
DEVICE void awaitEarlierProducts() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// clang-format off
#define PART(MODE, I) MODE(sum.parts[I][0]), MODE(sum.parts[I][1]), MODE(sum.parts[I][2]), MODE(sum.parts[I][3])
#define PARTS(MODE, I) PART(MODE, I), PART(MODE, (I) + 1), PART(MODE, (I) + 2), PART(MODE, (I) + 3)
#define SUMS32(MODE) PARTS(MODE, 0)
#define SUMS40(MODE) SUMS32(MODE), PART(MODE, 4)
#define SUMS64(MODE) SUMS32(MODE), PARTS(MODE, 4)
#define SUMS192(MODE) SUMS64(MODE), PARTS(MODE, 8), PARTS(MODE, 12), PARTS(MODE, 16), PARTS(MODE, 20)
#define LIST32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define LIST40 LIST32 ", %16, %17, %18, %19"
#define LIST64 LIST40 ", %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LIST192 LIST64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63" \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define MULTIPLY_AS(TYPE, COLUMNS, MODE, OPERANDS, ...)                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPE    \
               "." TYPE " {" LIST##COLUMNS "}, " OPERANDS ";"                  \
               : SUMS##COLUMNS(MODE) : __VA_ARGS__)
#define MULTIPLY_INTO(COLUMNS, ...)                                            \
  if constexpr (Columns == (COLUMNS) && Type == FloatType::BF16)               \
    MULTIPLY_AS("bf16", COLUMNS, __VA_ARGS__);                                 \
  else if constexpr (Columns == (COLUMNS))                                     \
    MULTIPLY_AS("f16", COLUMNS, __VA_ARGS__);
#define MULTIPLY(...)                                                          \
  do {                                                                         \
    static_assert(Columns == 32 || Columns == 40 || Columns == 64 ||           \
                  Columns == 192);                                             \
    MULTIPLY_INTO(32, __VA_ARGS__) MULTIPLY_INTO(40, __VA_ARGS__)              \
    MULTIPLY_INTO(64, __VA_ARGS__) MULTIPLY_INTO(192, __VA_ARGS__)             \
  } while (false)
// clang-format on

/// sum = lhs . rhs, or += if it `adds`, along 16 elements. These lie in a row
/// of each factor, unless it is transposed.
template <FloatType Type, bool LhsTransposed, bool RhsTransposed, int Columns>
DEVICE void multiply(Strip<Columns> &sum, uint64_t lhs, uint64_t rhs,
                     bool adds) {
  constexpr int kLeft = LhsTransposed, kRight = RhsTransposed;
  if (adds)
    MULTIPLY("+f", "%[l], %[r], 1, 1, 1, %[lt], %[rt]", [l] "l"(lhs),
             [r] "l"(rhs), [lt] "n"(kLeft), [rt] "n"(kRight));
  else
    MULTIPLY("=f", "%[l], %[r], 0, 1, 1, %[lt], %[rt]", [l] "l"(lhs),
             [r] "l"(rhs), [lt] "n"(kLeft), [rt] "n"(kRight));
}

/// sum = left . right^T, or += if it `adds`, for as many of the right rows as
/// it has columns, from `first` on. Rows are zero after `Width` elements.
template <FloatType Type, int Width, int Columns>
DEVICE void multiplyRows(Strip<Columns> &sum, Tile left, Tile right, int first,
                         bool adds) {
#pragma unroll
  for (int k = 0; k < Width; k += 16)
    multiply<Type, false, false>(sum, left.describe(0, k),
                                 right.describe(first, k), adds || k > 0);
}

/// sum += weights . tile, for the tile's 16 rows from `first` on.
template <FloatType Type, int Columns>
DEVICE void addMixed(Strip<Columns> &sum, const Squares &weights, Tile tile,
                     int first) {
  const uint32_t *pairs = weights.pairs;
  MULTIPLY("+f", "{%[a], %[b], %[c], %[d]}, %[r], 1, 1, 1, 1",
           [a] "r"(pairs[0]), [b] "r"(pairs[1]), [c] "r"(pairs[2]),
           [d] "r"(pairs[3]), [r] "l"(tile.describe(first, 0)));
}

/// sum += weights^T . tile
template <FloatType Type, int Columns>
DEVICE void addMixedByColumns(Strip<Columns> &sum, Tile weights, Tile tile) {
#pragma unroll
  for (int k = 0; k < kTile; k += 16)
    multiply<Type, true, true>(sum, weights.describe(k, 0), tile.describe(k, 0),
                               /*adds=*/true);
}

/// sum = left . right^T, or += if it `adds`, over the 16 columns from `k` on.
/// The right rows fill three tiles. The left tile may be stored transposed.
template <FloatType Type, bool Transposed>
DEVICE void multiplyWide(Strip<3 * kTile> &sum, Tile left, Tile right, int k,
                         bool adds) {
  // In a cluster, the upper bits of an address name its block.
  left.address %= 1 << 18;
  right.address %= 1 << 18;
  multiply<Type, Transposed, false>(
      sum, Transposed ? left.describe(k, 0) : left.describe(0, k),
      right.describe(0, k), adds);
}

#undef MULTIPLY
#undef MULTIPLY_INTO
#undef MULTIPLY_AS
#undef LIST192
#undef LIST64
#undef LIST40
#undef LIST32
#undef SUMS192
#undef SUMS64
#undef SUMS40
#undef SUMS32
#undef PARTS
#undef PART

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_TILES_CUH
