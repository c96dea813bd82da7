// The emulated GPU is as strict about alignment as a real one.

#include "LaneKernel.h"

#include <gtest/gtest.h>

#include <csignal>

using namespace headwater::codegen;

TEST(AlignmentDeathTest, AVectorThatIsNotAlignedTraps) {
  CodeTarget target = getThisCpu();
  target.kind = CodeTarget::Kind::Emulated;
  LaneKernel copy{"%z = llvm.load %px {alignment = 8} : !llvm.ptr -> $in",
                  "f32", "f32", 2, target};
  alignas(8) float x[3] = {1, 2, 3};
  float z[2] = {};
  copy.run(x, x, z, 1);
  EXPECT_EQ(z[1], 2);
  EXPECT_EXIT(copy.run(x + 1, x, z, 1), testing::KilledBySignal(SIGILL), "");
}
