// Depthwise convolutions and their gradients. A thread walks down a strip of an
// image with its channels' weights, or their sums, in registers. Each step
// takes one row of the output and `stride` rows of the input, and the next
// step's are loaded meanwhile. DepthwiseParameters.h says who takes what.

#include "DepthwiseParameters.h"
#include "KernelSupport.cuh"

#define UNROLLED_FOR(I, COUNT) _Pragma("unroll") for (int I = 0; I < COUNT; ++I)

using namespace headwater::cuda;
using Parameters = DepthwiseParameters;

DEVICE int min(int x, int y) { return x < y ? x : y; }
DEVICE int max(int x, int y) { return x < y ? y : x; }
DEVICE bool isBelow(unsigned place, unsigned end) { return place < end; }

namespace {
/// A crew's piece of work. Its rows and columns are those of the output.
struct Task {
  uint32_t sample;
  int begin, end, column;
};

template <FloatType Type, int Taps, int Stride>
class Thread {
public:
  static constexpr DepthwiseWindow kWindow = {Taps, Stride};

  MEMBER explicit Thread(const Parameters &p)
      : p(p), member(getThreadInBlock() % p.crewSize),
        crew(getThreadInBlock() / p.crewSize), crews(kThreads / p.crewSize),
        part(getBlock() / p.slices),
        sliceBegin(getBlock() % p.slices * p.crewSize * kChannels),
        sliceSize(min(p.crewSize * kChannels, p.channels - sliceBegin)) {}

  MEMBER void computeOutput() const;
  MEMBER void computeInput() const;
  MEMBER void computeKernel() const;

private:
  static constexpr int kThreads = kWindow.countThreads();
  static constexpr int kChannels = kWindow.countChannels();
  static constexpr int kColumns = kWindow.countColumns();
  static constexpr int kDepth = kWindow.getDepth();
  /// The columns of the input that a strip reads.
  static constexpr int kSpan = (kColumns - 1) * Stride + Taps;

  /// The thread's channels at one place.
  using Floats = float __attribute__((ext_vector_type(kChannels)));
  using Halves = uint32_t __attribute__((ext_vector_type(kChannels / 2)));
  using Window = Floats[Taps][Taps];

  template <int Rows, int Columns>
  struct Patch {
    Floats at[Rows][Columns] = {};
  };

  /// Some columns of a sample. Beyond its edges, they hold zeros.
  template <int Columns>
  class Strip {
  public:
    MEMBER Strip(const Thread &thread, const DepthwiseImage &image,
                 uint32_t sample, int first)
        : image(image), origin(image.address + sample * image.sampleStride +
                               first * image.columnStride +
                               (thread.sliceBegin + thread.member * kChannels) *
                                   sizeof(uint16_t)) {
      UNROLLED_FOR (i, Columns)
        columns |= isBelow(first + i, image.columns) << i;
    }

    MEMBER void load(int row, bool isWanted, Halves (&into)[Columns]) const {
      Line line = getLine(row, isWanted);
      UNROLLED_FOR (i, Columns)
        into[i] = line.has(i) ? *line.find(i) : Halves{};
    }

    MEMBER void prefetch(int row, bool isWanted, int column) const {
      if (Line line = getLine(row, isWanted); line.has(column))
        asm volatile("prefetch.global.L2 [%0];" ::"l"(line.find(column)));
    }

    MEMBER void store(int row, bool isWanted,
                      const Floats (&values)[Columns]) const {
      Line line = getLine(row, isWanted);
      UNROLLED_FOR (i, Columns) {
        Halves halves;
        UNROLLED_FOR (pair, kChannels / 2) {
          float both[] = {values[i][2 * pair], values[i][2 * pair + 1]};
          halves[pair] = pack<Type>(both);
        }
        if (line.has(i))
          *line.find(i) = halves;
      }
    }

  private:
    using Pointer = Halves __attribute__((address_space(1))) *;

    struct Line {
      uint64_t address;
      uint32_t stride, columns;

      MEMBER bool has(int i) const { return columns & 1 << i; }
      MEMBER Pointer find(uint32_t i) const {
        return reinterpret_cast<Pointer>(address + uint64_t{i} * stride);
      }
    };

    /// The optimizer must not see through this, or it would keep each column's
    /// address in registers.
    MEMBER Line getLine(int row, bool isWanted) const {
      Line line = {origin + int64_t{row} * image.rowStride,
                   static_cast<uint32_t>(image.columnStride),
                   isWanted && isBelow(row, image.rows) ? columns : 0};
      asm volatile(""
                   : "+l"(line.address), "+r"(line.stride), "+r"(line.columns));
      return line;
    }

    const DepthwiseImage &image;
    uint64_t origin;
    /// A bit for each that lies within the image.
    uint32_t columns = 0;
  };

  /// Goes down a strip, and keeps the loads of its next rows in flight.
  template <int Rows, int Columns>
  class Reader {
  public:
    /// It reads `steps` times from `row` on, and gives zeros after that.
    MEMBER Reader(const Strip<Columns> &strip, int row, int steps)
        : strip(strip), row(row), end(row + steps * Rows) {
      start();
    }

    MEMBER Patch<Rows, Columns> read() {
      Patch<Rows, Columns> patch;
      UNROLLED_FOR (y, Rows)
        UNROLLED_FOR (x, Columns)
          UNROLLED_FOR (c, kChannels)
            patch.at[y][x][c] = unpack<Type>(next[y][x][c / 2], c % 2);
      row += Rows;
      start();
      return patch;
    }

  private:
    MEMBER void start() {
      // With large windows, too few threads fit to cover the memory's latency.
      // Neighbours share a sector, so each prefetches it in another column.
      constexpr int ahead = 3, own = Rows * kColumns;
      UNROLLED_FOR (y, Rows) {
        strip.load(row + y, row < end, next[y]);
        if (Taps > 3)
          strip.prefetch(row + ahead * Rows + y, row + ahead * Rows < end,
                         (Columns - own) / 2 + getThreadInBlock() % own);
      }
    }

    Strip<Columns> strip;
    int row, end;
    Halves next[Rows][Columns];
  };

  /// Moves each row one place on, and puts `row` first.
  template <int Columns>
  DEVICE void push(Patch<kDepth, Columns> &rows, const Patch<1, Columns> &row) {
    UNROLLED_FOR (x, Columns) {
      UNROLLED_FOR (y, kDepth - 1)
        rows.at[kDepth - 1 - y][x] = rows.at[kDepth - 2 - y][x];
      rows.at[0][x] = row.at[0][x];
    }
  }

  /// Calls `body` with each tap's row and column, and each column of a strip.
  template <typename Body>
  DEVICE void forEachProduct(Body body) {
    UNROLLED_FOR (y, Taps)
      UNROLLED_FOR (x, Taps)
        UNROLLED_FOR (column, kColumns)
          body(y, x, column);
  }

  template <typename Body>
  MEMBER void forEachTask(Body body) const {
    if (crew >= crews || member * kChannels >= sliceSize)
      return;
    for (uint32_t task = part * crews + crew; task < p.tasks;
         task += p.parts * crews) {
      int begin = task / p.strips % p.runs * p.runLength;
      body(Task{task / p.strips / p.runs, begin, begin + p.runLength,
                static_cast<int>(task % p.strips * kColumns)});
    }
  }

  /// The end of the steps that read some of a task's input.
  MEMBER int getEndOfInput(const Task &task) const {
    return min(task.end + kDepth - 1,
               (p.topPad + p.input.rows + Stride - 1) / Stride);
  }

  MEMBER Reader<Stride, kSpan> readInput(const Task &task, int step) const {
    return {{*this, p.input, task.sample, task.column * Stride - p.leftPad},
            step * Stride - p.topPad,
            getEndOfInput(task) - step};
  }

  MEMBER void loadWeights(Window &weights) const;
  MEMBER void storeSums(const Window &sums) const;

  const Parameters &p;
  int member, crew, crews, part;
  /// In channels.
  int sliceBegin, sliceSize;
};
} // namespace

/// Each channel's weights lie together, so the block transposes them.
template <FloatType Type, int Taps, int Stride>
MEMBER void Thread<Type, Taps, Stride>::loadWeights(Window &weights) const {
  constexpr int area = Taps * Taps;
  static __attribute__((shared)) float all[kLargestCrew * kChannels][area];
  UNROLLED_FOR (round, countPieces(sizeof(all) / sizeof(float), kThreads)) {
    unsigned i = round * kThreads + getThreadInBlock();
    int channel = i / area, tap = i % area;
    if (channel < sliceSize)
      all[channel][tap] = at<Half<Type>>(
          p.kernel.address,
          getOffset(p.kernel, {sliceBegin + channel, tap / Taps, tap % Taps}));
  }
  __syncthreads();
  UNROLLED_FOR (tap, area)
    UNROLLED_FOR (c, kChannels)
      weights[tap / Taps][tap % Taps][c] = all[member * kChannels + c][tap];
}

/// A step adds to its own row of the output and to those above, of which the
/// highest is then complete.
template <FloatType Type, int Taps, int Stride>
MEMBER void Thread<Type, Taps, Stride>::computeOutput() const {
  Window weights;
  loadWeights(weights);
  forEachTask([&](const Task &task) INLINED {
    Strip<kColumns> output(*this, p.output, task.sample, task.column);
    Patch<kDepth, kColumns> sums;
    auto finish = [&](int step, int depth) INLINED {
      int row = step - depth;
      output.store(row, row >= task.begin && row < task.end, sums.at[depth]);
    };

    int step = max(task.begin, p.topPad / Stride);
    Reader input = readInput(task, step);
    for (int end = getEndOfInput(task); step < end; ++step) {
      Patch values = input.read();
      push(sums, {});
      forEachProduct([&](int y, int x, int column) INLINED {
        sums.at[y / Stride][column] +=
            weights[y][x] * values.at[y % Stride][column * Stride + x];
      });
      finish(step, kDepth - 1);
    }
    UNROLLED_FOR (depth, kDepth - 1)
      finish(step - 1, depth);
  });
}

/// A step gives the rows of the input at which its windows begin.
template <FloatType Type, int Taps, int Stride>
MEMBER void Thread<Type, Taps, Stride>::computeInput() const {
  constexpr int before = kDepth - 1;
  Window weights;
  loadWeights(weights);
  forEachTask([&](const Task &task) INLINED {
    Strip<kColumns * Stride> input(*this, p.input, task.sample,
                                   task.column * Stride - p.leftPad);
    int step = max(task.begin - before, 0);
    Reader<1, before + kColumns> output(
        {*this, p.output, task.sample, task.column - before}, step,
        task.end - step);
    for (Patch<kDepth, before + kColumns> recent; step < task.end; ++step) {
      push(recent, output.read());
      Patch<Stride, kColumns * Stride> sums;
      forEachProduct([&](int y, int x, int column) INLINED {
        sums.at[y % Stride][column * Stride + x % Stride] +=
            weights[y][x] * recent.at[y / Stride][before + column - x / Stride];
      });
      UNROLLED_FOR (y, Stride)
        input.store(step * Stride + y - p.topPad, step >= task.begin,
                    sums.at[y]);
    }
  });
}

/// Adds up the sums of the block's crews, a row of taps at a time.
template <FloatType Type, int Taps, int Stride>
MEMBER void Thread<Type, Taps, Stride>::storeSums(const Window &sums) const {
  static __attribute__((shared)) Floats all[Taps][kThreads];
  UNROLLED_FOR (y, Taps) {
    UNROLLED_FOR (x, Taps)
      all[x][getThreadInBlock()] = sums[y][x];
    __syncthreads();
    static_assert(kThreads / kLargestCrew >= Taps);
    if (int x = crew; x < Taps && member * kChannels < sliceSize) {
      Floats total = {};
      for (int other = 0; other < crews; ++other)
        total += all[x][other * p.crewSize + member];
      int64_t row = (part * Taps + y) * Taps + x;
      at<Floats>(p.partialSums,
                 (row * p.channels + sliceBegin) / kChannels + member) = total;
    }
    __syncthreads();
  }
}

template <FloatType Type, int Taps, int Stride>
MEMBER void Thread<Type, Taps, Stride>::computeKernel() const {
  Window sums = {};
  forEachTask([&](const Task &task) INLINED {
    Reader input = readInput(task, task.begin);
    Reader<1, kColumns> output({*this, p.output, task.sample, task.column},
                               task.begin, p.runLength);
    Patch<kDepth, kColumns> recent;
    for (int step = task.begin, end = getEndOfInput(task); step < end; ++step) {
      Patch values = input.read();
      push(recent, output.read());
      if (step >= p.topPad / Stride)
        forEachProduct([&](int y, int x, int column) INLINED {
          sums[y][x] += recent.at[y / Stride][column] *
                        values.at[y % Stride][column * Stride + x];
        });
    }
  });
  storeSums(sums);
}

/// Gives the kernel's gradient from the blocks' sums, in a fixed order.
KERNEL __attribute__((launch_bounds(kPartsAtOnce * kWarpSize)))
addParts(const Parameters p) {
  static __attribute__((shared)) float all[kPartsAtOnce][kWarpSize];
  int lane = getThreadInBlock() % kWarpSize,
      warp = getThreadInBlock() / kWarpSize;
  int64_t weights = int64_t{p.channels} * p.taps * p.taps;
  int64_t weight = int64_t{getBlock()} * kWarpSize + lane;
  float total = 0;
#pragma unroll 8
  for (uint32_t part = warp; part < p.parts; part += kPartsAtOnce)
    if (weight < weights)
      total += at<float>(p.partialSums, part * weights + weight);
  all[warp][lane] = total;
  __syncthreads();
  if (warp > 0 || weight >= weights)
    return;
  UNROLLED_FOR (other, kPartsAtOnce - 1)
    total += all[other + 1][lane];
  int tap = weight / p.channels;
  store(p.kernel,
        getOffset(p.kernel, {weight % p.channels, tap / p.taps, tap % p.taps}),
        total);
}

#define DEFINE_KERNEL(JOB, NAME, TYPE, TAPS, STRIDE)                           \
  KERNEL __attribute__((                                                       \
      launch_bounds(DepthwiseWindow{TAPS, STRIDE}.countThreads(),              \
                    DepthwiseWindow{TAPS, STRIDE}.countBlocksOnProcessor())))  \
  JOB##NAME##Taps##TAPS##Stride##STRIDE(const Parameters p) {                  \
    Thread<FloatType::TYPE, TAPS, STRIDE>(p).JOB();                            \
  }
// Without a stride, the compiler gets the input's gradient as an output.
#define DEFINE_JOBS(...)                                                       \
  DEFINE_KERNEL(computeOutput, __VA_ARGS__, 1)                                 \
  DEFINE_KERNEL(computeOutput, __VA_ARGS__, 2)                                 \
  DEFINE_KERNEL(computeKernel, __VA_ARGS__, 1)                                 \
  DEFINE_KERNEL(computeKernel, __VA_ARGS__, 2)                                 \
  DEFINE_KERNEL(computeInput, __VA_ARGS__, 2)
#define DEFINE_WINDOWS(...)                                                    \
  DEFINE_JOBS(__VA_ARGS__, 3)                                                  \
  DEFINE_JOBS(__VA_ARGS__, 5) DEFINE_JOBS(__VA_ARGS__, 7)
DEFINE_WINDOWS(Bf16, BF16)
DEFINE_WINDOWS(F16, F16)
