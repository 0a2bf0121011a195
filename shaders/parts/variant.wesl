// What a kernel is compiled for. The linker turns each `override` into a constant, and unrolls every
// `for` loop that counts up to one, because values stay in registers only under constant indices.
//
// `@if` tests these flags:
//
//   backward      the pass computes gradients
//   columns       neighbouring invocations are in different teams, and each lane is a set of its own
//   centred       statistics include a mean, which they do not in RMS norm
//   l2            a set is divided by its length, or by eps if that is more
//   frozen        mean and variance are parameters, as in batch norm for inference
//   ragged        runs may start and end inside a vector
//   tiny_eps      eps is above 0, but too small to hide squares that underflow
//   regroups_sums the compiler regroups chains of sums
//   narrows       some result has 16 bits
//   folds         the usual path folds the scale and the bias into the statistics
//   masks         padding or transparency leaves some elements out of the statistics
//   pixels        a vector is a pixel of an image; see `pixels.wesl`
//   subgroups     invocations may trade values by shuffles
//   NAME          the kernel uses the operand of that name
//   NAME_varies   that operand differs between the vectors of one invocation
//
// A flag that only one file tests is explained there. `docs/architecture.md` defines the words.

override WORKGROUP: u32;

// Elements in a vector, which is what one invocation loads at once: 1, 2, 4 or 8, or a pixel's colours.
override LANES: u32;
// Arithmetic works on quads of `f32`. A vector has `QUADS` of them, and `QUAD_LANES` lanes of each
// are in use. Compilers drop the work on the others.
override QUADS: u32;
override QUAD_LANES: u32;

// Invocations that share a reduction.
override TEAM: u32;
// Vectors that an invocation loads before it uses any.
override SLOTS: u32;
// Those whose results it computes before it stores any.
override STORED_SLOTS: u32;
// Neighbouring vectors that it takes together, so that it writes whole words.
override BUNDLE: u32;

// Bits as they lie in memory, from the first word on.
alias Bits = vec4u;
// A record of moments or gradient sums for each lane of a quad.
alias Records = array<Bits, 4>;
alias Vector = array<vec4f, QUADS>;
alias Mask = array<vec4<bool>, QUADS>;

const LANE_NUMBERS = vec4(0u, 1u, 2u, 3u);
// Those that are summed and stored, which in a pixel may be its alpha too.
@if(output_alpha) const LANES_IN_USE = vec4(true);
@if(!output_alpha) const LANES_IN_USE = LANE_NUMBERS < vec4(QUAD_LANES);
