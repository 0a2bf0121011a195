//! Runs the three stages one cluster at a time, so that the later ones find their input in the cache.
#![expect(unsafe_code, reason = "it promises that threads keep to their regions")]

use std::sync::atomic::Ordering;

use fearless_simd::Level;

use super::array::Array;
use super::buffer::Buffer;
use super::divide::{Division, SET_SUMS, SUMMED, Sums};
use super::grids::Grids;
use super::kernels::{Backward, Distances, Epilogue, Forward, GradientTerms};
use super::region::Region;
use super::schedule::Schedule;
use super::sets::{Field, Sets};
use super::threads::Threads;
use super::tile::{COLUMNS, Tile};
use super::transfer::{Transfer, transfer};
use super::vector::LANES;
use super::walk::{Direction, walk, with_few_terms};
use super::{alpha, moments};
use crate::geometry::{MAX_DIMS, Part, PerDim};
use crate::host_arrays::HostArrays;
use crate::problem::Problem;
use crate::view::View;
use crate::{Access, DType, Layer, Lengths, Operand};

const SUMMANDS: [Operand; 3] = [Operand::Input, Operand::Addend, Operand::BroadcastAddend];
const OTHER_SOURCES: [Operand; 4] =
    [Operand::Scale, Operand::Bias, Operand::Residual, Operand::GradOutput];
const RESULTS: [Operand; 5] =
    [Operand::Output, Operand::Sum, Operand::GradInput, Operand::GradAddend, Operand::GradResidual];

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Distances { weight: f32 },
    GradientTerms,
    Results,
}

/// One call.
pub(super) struct Job<'a> {
    level: Level,
    problem: &'a Problem,
    schedule: &'a Schedule,
    epilogue: Epilogue,
    arrays: [Option<Array<'a>>; Operand::COUNT],
    /// How many of a set's elements are not padding.
    count: &'a dyn Fn(usize) -> usize,
}

/// Runs a pass on arrays that were checked against it, with the parameters that `layer` holds.
pub(super) fn run(
    level: Level,
    problem: &Problem,
    schedule: &Schedule,
    layer: &Layer,
    given: &mut HostArrays,
) {
    let is_empty = problem.geometry.size.len() == 0;
    for desc in problem.needs.values().filter(|desc| desc.access == Access::Write) {
        if is_empty || (SUMMED.contains(&desc.operand) && desc.operand != SET_SUMS) {
            given.bytes_mut(desc.operand)[..desc.bytes()].fill(0);
        }
    }
    let count = problem.valid_counts().expect("the lengths are on the host");
    let mut job = Job {
        level,
        problem,
        schedule,
        epilogue: Epilogue::new(layer),
        arrays: [None; _],
        count: &count,
    };
    job.take_arrays(layer, given);
    if !problem.computes_moments() && problem.running().is_some() {
        job.follow_given_moments();
    }
    if is_empty {
        return;
    }
    // Asking about the pool would start it.
    let is_serial = problem.geometry.size.len() <= schedule.serial_len;
    let threads = if is_serial { Threads::Exactly(1) } else { Threads::sharing(schedule.bytes) };
    // Each cluster has its own sums for its sets.
    let sums = SUMMED.map(|operand| job.arrays[operand as usize].filter(|_| operand != SET_SUMS));
    // SAFETY: a cluster writes its own elements of tensors, where each has its own address, and a tensor
    // that is overwritten has the same ones. It writes records only if it holds whole sets.
    unsafe {
        job.division(&schedule.cluster, &|region, sums, threads| {
            job.cluster(region, sums, threads)
        })
        .run(&Region::whole(&problem.geometry), &sums, threads);
    }
}

impl<'a> Job<'a> {
    #[inline]
    fn take_arrays<'b: 'a>(&mut self, layer: &'a Layer, given: &mut HostArrays<'b>) {
        let (problem, mut overwrites) = (self.problem, false);
        for desc in problem.needs.values() {
            let (operand, dtype) = (desc.operand, desc.dtype.unwrap_or(DType::F32));
            self.arrays[operand as usize] = if given.home(operand) != operand {
                overwrites = true;
                None
            } else if desc.access == Access::Read {
                Some(Array::shared(given.take(operand), dtype, &desc.view))
            } else {
                let mut array = Array::exclusive(given.take_mut(operand), dtype, &desc.view);
                array.streams = self.schedule.streams && operand.is_tensor() && !given.are_fresh;
                Some(array)
            };
            if let Some(array) = &mut self.arrays[operand as usize] {
                array.pixels = desc.pixels;
                if desc.dtype.is_none() {
                    *array = array.of_records(&self.schedule.record_strides);
                }
            }
        }
        for desc in problem.tensors().take_while(|_| overwrites) {
            let home = given.home(desc.operand);
            if let Some(result) =
                self.arrays[home as usize].as_mut().filter(|_| home != desc.operand)
            {
                // Its lines are in the cache already.
                result.streams = false;
                self.arrays[desc.operand as usize] =
                    desc.dtype.map(|dtype| result.cast(dtype, desc.pixels));
            }
        }
        for (operand, param) in layer.params().filter(|param| !problem.uses(param.0)) {
            let view = problem.view(operand).unwrap_or(&View::CONSTANT);
            self.arrays[operand as usize] =
                Some(Array::shared(bytemuck::cast_slice(param.on_host()), DType::F32, view));
        }
    }

    #[inline]
    fn array(&self, operand: Operand) -> Option<&Array<'a>> {
        self.arrays[operand as usize].as_ref()
    }

    #[inline]
    fn division<'b>(
        &self,
        part: &'b PerDim,
        visit: &'b dyn Fn(&Region, &Sums, Threads),
    ) -> Division<'b> {
        Division { level: self.level, part, serial_len: self.schedule.serial_len, visit }
    }

    fn cluster(&self, region: &Region, sums: &Sums, threads: Threads) {
        let (problem, schedule) = (self.problem, self.schedule);
        // With padding, a cluster is one sample or the whole batch, so its sets have one count.
        let count = if problem.frozen() {
            1
        } else {
            (self.count)(region.address(&problem.sets.strides)) as u32
        };
        let sets = Sets::new(self.level, problem, region, &schedule.set_dims, count);
        if problem.padding.is_none() && schedule.is_one_tile(region) {
            // It is bound, and staged if need be, once for all stages.
            let tile = schedule.arrange(region);
            self.stages(&sets, Some(&mut Grids::new(self.level, &tile)), sums, threads);
        } else {
            self.stages(&sets, None, sums, threads);
        }
    }

    fn stages<'b>(
        &'b self,
        sets: &'b Sets,
        mut grids: Option<&mut Grids<'b>>,
        &[_, bias, scale, addend]: &Sums<'b>,
        threads: Threads,
    ) {
        let (problem, region) = (self.problem, sets.region);
        let exchange =
            |how, field, operand| self.array(operand).map(|array| sets.transfer(how, field, array));
        let mut run = |stage, sums: &Sums<'b>| match &mut grids {
            Some(grids) => self.tile(stage, grids, sets, sums),
            None => self.tiles(stage, sets, sums, threads),
        };
        let of_sets = Some(sets.array(Field::Sum, 2));

        if problem.computes_moments() {
            let sums = [of_sets, None, None, None];
            let sampled = self.schedule.starts_from_sample.then(|| {
                let (sample, count) = self.schedule.sample(region);
                let stage = Stage::Distances { weight: 1.0 };
                self.tile(stage, &mut Grids::new(self.level, &sample), sets, &sums);
                count
            });
            moments::find(problem, sets, sampled, |weight| run(Stage::Distances { weight }, &sums));
            exchange(Transfer::Scatter, Field::Count, Operand::Statistics);
            self.update_running(sets, |array| array);
        } else if problem.frozen() {
            exchange(Transfer::Gather, Field::Pivot, Operand::Mean);
            exchange(Transfer::Gather, Field::M2, Operand::Var);
        } else {
            exchange(Transfer::Gather, Field::Count, Operand::Statistics);
            sets.share_by_count();
        }
        sets.close_statistics();

        if problem.computes_sums() || problem.sums_parameters() {
            run(
                Stage::GradientTerms,
                &[of_sets.filter(|_| problem.computes_sums()), bias, scale, None],
            );
        }
        if problem.computes_sums() && problem.uses(Operand::GradientSums) {
            sets.close_gradient_sums();
            exchange(Transfer::Scatter, Field::SummedCount, Operand::GradientSums);
        }
        if self.is_through_statistics() {
            exchange(Transfer::Gather, Field::SummedCount, Operand::GradientSums);
            sets.close_gradients();
        }
        if problem.uses(Operand::Output)
            || problem.uses(Operand::GradResidual)
            || problem.reaches_input()
        {
            run(Stage::Results, &[None, None, None, addend]);
        }
    }

    /// `view` gives an array the strides of the sets' region.
    #[inline]
    fn update_running(&self, sets: &Sets, view: impl Fn(Array<'a>) -> Array<'a>) {
        let Some(running) = self.problem.running() else { return };
        let transfer = |how| {
            for (operand, field) in [
                (Operand::RunningMean, Field::RunningMean),
                (Operand::RunningVar, Field::RunningVar),
            ] {
                self.array(operand).inspect(|&&array| sets.transfer(how, field, &view(array)));
            }
        };
        transfer(Transfer::Gather);
        sets.update_running(running);
        transfer(Transfer::Scatter);
    }

    /// Updates the running statistics from given ones, for which the tensor may even be empty.
    fn follow_given_moments(&self) {
        const LIST: [PerDim; 2] = [[1; MAX_DIMS], [4; MAX_DIMS]];
        let Some(given) =
            self.array(Operand::Statistics).filter(|_| self.problem.geometry.sets() > 0)
        else {
            return;
        };
        let list = Region { rank: 1, start: [0; _], size: [self.problem.geometry.sets(); _] };
        let visit = |region: &Region, _: &Sums, _| {
            let sets = Sets::new(self.level, self.problem, region, &[0], 0);
            sets.transfer(Transfer::Gather, Field::Count, &given.of_records(&LIST[1]));
            self.update_running(&sets, |array| array.with_strides(&LIST[0]));
        };
        // SAFETY: each part writes the values of its own sets.
        unsafe { self.division(&[1024; _], &visit).run(&list, &[None; _], Threads::Exactly(1)) };
    }

    #[inline]
    fn is_through_statistics(&self) -> bool {
        self.problem.reaches_input() && !self.problem.frozen()
    }

    fn tiles(&self, stage: Stage, sets: &Sets, sums: &Sums, threads: Threads) {
        let visit = |region: &Region, sums: &Sums, _| {
            let [valid, padding] = self.part_from_padding(region);
            if let Some(valid) = valid {
                self.schedule.tiles(&valid, |tile| {
                    self.tile(stage, &mut Grids::new(self.level, tile), sets, sums)
                });
            }
            if let Some(padding) = padding.filter(|_| stage == Stage::Results) {
                self.zero_results(&padding);
            }
        };
        // SAFETY: a tile writes its own elements of tensors, and reads fields that are not sums.
        unsafe { self.division(&self.schedule.tile, &visit).run(sets.region, sums, threads) };
    }

    /// The valid part of a region within one sample, and the rest.
    fn part_from_padding(&self, region: &Region) -> [Option<Region>; 2] {
        let problem = self.problem;
        let (Some(Lengths::Values(lengths)), Some(padding)) =
            (&problem.layer.lengths, &problem.padding)
        else {
            return [Some(*region), None];
        };
        let sample = (0..region.rank).find(|&dim| problem.geometry.parts[dim] == Part::Samples);
        let length = lengths[sample.map_or(0, |dim| region.start[dim])] as usize;
        let Some(dim) = padding.position.strides.iter().position(|&stride| stride != 0) else {
            return [(length > 0).then_some(*region), (length == 0).then_some(*region)];
        };
        let valid = length.saturating_sub(region.start[dim]).min(region.size[dim]);
        region.split(dim, valid).map(|part| (part.size[dim] > 0).then_some(part))
    }

    fn zero_results(&self, region: &Region) {
        let tile = Tile::flat(region, 0..region.rank);
        let zeros = Buffer::zeroed(region.len().div_ceil(LANES));
        for array in RESULTS.into_iter().filter_map(|operand| self.array(operand)) {
            transfer(self.level, Transfer::Scatter, array, &tile, [0, 0, 1], zeros.lines());
        }
    }

    fn handle_alpha(&self, stage: Stage, grids: &mut Grids, sets: &Sets) {
        let has_transparency = self.problem.has_transparency();
        if stage == Stage::Results {
            if self.problem.need(Operand::Output).has_alpha() {
                alpha::pass_through(grids, has_transparency);
            }
        } else if has_transparency {
            let (visible, [layers, _, width]) = (alpha::count_visible(grids), grids.shape());
            sets.visible.fetch_add(visible, Ordering::Relaxed);
            if visible < layers * width {
                grids.bind_alpha();
            }
        }
    }

    fn tile<'b>(&self, stage: Stage, grids: &mut Grids<'b>, sets: &'b Sets, sums: &Sums<'b>)
    where
        'a: 'b,
    {
        let (schedule, epilogue) = (self.schedule, self.epilogue);
        let ahead =
            schedule.ahead(sets.region, &self.problem.geometry.dims, stage == Stage::Results);
        let (direction, prefetches) = (schedule.direction, ahead.is_some());
        let mut keep = |operands: &[Operand]| {
            for &operand in operands {
                if let Some(array) = self.array(operand) {
                    grids.keep(operand, array, ahead);
                }
            }
        };
        keep(&SUMMANDS);
        let through_statistics = self.is_through_statistics();
        let fields = match stage {
            Stage::Distances { .. } => 1,
            Stage::Results if self.problem.is_backward() => 5,
            _ => 3,
        };
        if fields > 1 {
            keep(&OTHER_SOURCES);
        }
        if stage == Stage::Results {
            keep(&[Operand::GradSum]);
            for operand in RESULTS {
                if let Some(array) = self.array(operand) {
                    grids.bind(operand, array, Transfer::Scatter, |varies| varies);
                }
            }
        }
        if self.problem.image_width.is_some() {
            self.handle_alpha(stage, grids, sets);
        }
        // Where sums run down, even a single set is given for each column, as the plain variants expect.
        let (shape, held) = (grids.shape(), (stage != Stage::Results).then_some(direction));
        let by_column = direction == Direction::Down && shape[COLUMNS] > 1;
        let of_sets = |[layers, rows, columns]: [bool; 3]| [layers, rows, columns || by_column];
        grids.bind(
            Operand::Statistics,
            &sets.array(Field::Centre, fields),
            Transfer::Gather,
            of_sets,
        );
        for (operand, array) in SUMMED.into_iter().zip(sums) {
            if let Some(array) = array {
                grids.bind(operand, array, Transfer::Add, |varies| {
                    with_few_terms(
                        if operand == SET_SUMS { of_sets(varies) } else { varies },
                        shape,
                        held,
                    )
                });
            }
        }
        match stage {
            Stage::Distances { weight } => walk(Distances { weight }, grids, direction, prefetches),
            Stage::GradientTerms => walk(GradientTerms(epilogue), grids, direction, prefetches),
            _ if self.problem.is_backward() => {
                walk(Backward { epilogue, through_statistics }, grids, direction, prefetches);
            }
            _ => walk(Forward(epilogue), grids, direction, prefetches),
        }
    }
}
