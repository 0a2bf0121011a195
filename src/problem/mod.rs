//! Checks a layer, a tensor and a pass against each other. Both back ends start from the result.

mod checks;
mod images;
mod order;
mod strided;

use smallvec::SmallVec;

pub(crate) use self::order::Meaning;
use self::order::Order;
use self::strided::{Broadcast, Strided};
use crate::geometry::{Axes, Geometry, MAX_DIMS, Part, Piece, Scope};
use crate::layer::{Kind, Measure};
use crate::moments::LEAST_VARIANCE;
use crate::operand::{OperandMap, OperandSet};
use crate::view::View;
use crate::{
    Access, DType, Error, Layer, Lengths, Operand, OperandDesc, Param, Pass, Result, Running,
    TensorDesc,
};

/// A pass that is known to make sense.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub layer: Layer,
    pub pass: Pass,
    pub geometry: Geometry,
    pub padding: Option<Padding>,
    /// Every array that the caller must give.
    pub needs: OperandMap<OperandDesc>,
    /// The arrays that the layer holds.
    held: OperandMap<View>,
    /// Each element's set.
    pub sets: View,
    /// If the input or the output is an image, whose channels are then the last dim.
    pub image_width: Option<usize>,
}

/// How valid lengths map onto the geometry.
#[derive(Clone, Debug)]
pub(crate) struct Padding {
    /// Each element's position along the first spatial axis.
    pub position: Box<View>,
    /// Elements of one channel at each such position.
    pub per_position: usize,
}

impl Layer {
    /// Checks that the layer makes sense for a tensor. This needs no device.
    ///
    /// # Errors
    /// Whatever is wrong with the two descriptions.
    pub fn validate(&self, tensor: &TensorDesc) -> Result<()> {
        self.statistics_len(tensor).map(drop)
    }

    /// How many [`Moments`](crate::Moments) the layer has for a tensor.
    ///
    /// # Errors
    /// As for [`validate`](Self::validate).
    pub fn statistics_len(&self, tensor: &TensorDesc) -> Result<usize> {
        Ok(Problem::new(self, tensor, Pass::Forward)?.geometry.sets())
    }

    /// The arrays that the caller must give to a pass.
    ///
    /// # Errors
    /// As for [`validate`](Self::validate), or if the layer has no such pass.
    pub fn operands(&self, tensor: &TensorDesc, pass: Pass) -> Result<Vec<OperandDesc>> {
        Ok(Problem::new(self, tensor, pass)?.needs.values().cloned().collect())
    }
}

/// An array with a stride for each axis of the tensor. A dense tensor has none of its own.
type Listed = (Operand, Option<(Access, Option<DType>)>, Option<Strided>);

impl Problem {
    pub fn new(layer: &Layer, tensor: &TensorDesc, pass: Pass) -> Result<Self> {
        checks::numbers(layer)?;
        tensor.check_options()?;
        let (shape, dense) = (&tensor.shape[..], Strided::dense(&tensor.shape)?);
        let meaning = Meaning::new(layer, tensor)?;
        checks::pass(layer, pass)?;
        let image_width = images::width(layer, tensor, pass, &meaning)?;

        let mut arrays = SmallVec::<Listed, 6>::new();
        for (operand, access) in tensors(layer, pass) {
            let strided = match tensor.pixels_of(operand)? {
                Some(pixels) => Some(images::strided(operand, pixels, tensor, &meaning)?),
                None => tensor
                    .placement_of(operand)
                    .map(|own| Strided::tensor(shape, own))
                    .transpose()?,
            };
            let dtype = tensor.dtype_of(operand);
            checks::dtype(operand, Some(dtype))?;
            arrays.push((operand, Some((access, Some(dtype))), strided));
        }
        let tensor_count = arrays.len();
        list_params(layer, pass, shape, &meaning, &mut arrays)?;
        let spatial =
            (!meaning.are_normalized).then(|| meaning.first_spatial()).filter(|_| shape.len() > 2);
        if let Some(lengths) = &layer.lengths {
            checks::lengths(lengths, shape[0], spatial.map(|axis| shape[axis]))?;
            let given = matches!(lengths, Lengths::Buffer).then_some((Access::Read, None));
            arrays.push((Operand::Lengths, given, Some(Strided::along(0, shape))));
        }
        let position = layer.lengths.as_ref().and(spatial).map(|axis| Strided::along(axis, shape));

        let own = arrays.iter().map(|(_, _, strided)| strided.as_ref().unwrap_or(&dense));
        let samples_differ =
            position.is_some() || own.clone().skip(tensor_count).any(|array| array.strides[0] != 0);
        let input = arrays[0].2.as_ref().unwrap_or(&dense);
        let mut order = Order::new(
            layer,
            shape,
            &meaning,
            &input.strides,
            samples_differ,
            image_width.is_some(),
        )?;
        let geometry =
            order.geometry(own.clone().chain(&position).map(|array| &array.strides[..]))?;

        let strides = geometry.dense_strides(|dim| !geometry.scope.spans(geometry.parts[dim]));
        let sets = View { offset: 0, strides, extent: geometry.sets() };
        let padding = position.as_ref().map(|position| Padding {
            per_position: shape[1..].iter().product::<usize>()
                / (geometry.size.channels() * position.extent).max(1),
            position: Box::new(order.view(position)),
        });
        let (needs, held) = Default::default();
        let mut problem =
            Self { layer: layer.clone(), pass, geometry, padding, needs, held, sets, image_width };
        for (&(operand, given, _), array) in arrays.iter().zip(own) {
            match (given, order.view(array)) {
                (Some((access, dtype)), view) => {
                    let (is_placed, pixels) = (array.is_placed, tensor.pixels_of(operand)?);
                    problem.needs.insert(
                        operand,
                        OperandDesc { operand, access, dtype, view, is_placed, pixels },
                    );
                }
                (None, view) => problem.held.insert(operand, view),
            }
        }
        problem.list_records();
        problem.check_sets()?;
        Ok(problem)
    }

    #[inline]
    fn list_records(&mut self) {
        use Access::{Read, Update, Write};
        let (pass, view, updates) = (self.pass, self.sets, self.running().is_some());
        let (exchanged, computed) =
            (!self.frozen() && pass != Pass::Forward, self.computes_moments());
        let mut need = |is_needed: bool, operand, dtype, access| {
            if is_needed {
                self.needs.insert(
                    operand,
                    OperandDesc { operand, access, dtype, view, is_placed: false, pixels: None },
                );
            }
        };
        need(exchanged, Operand::Statistics, None, if computed { Write } else { Read });
        need(matches!(pass, Pass::GradientSums(_)), Operand::GradientSums, None, Write);
        need(matches!(pass, Pass::BackwardWithSums(_)), Operand::GradientSums, None, Read);
        need(updates, Operand::RunningMean, Some(DType::F32), Update);
        need(updates, Operand::RunningVar, Some(DType::F32), Update);
    }

    /// One with no tensor, which joins `len` given records to running ones.
    pub fn of_records(len: usize) -> Result<Self> {
        let mut problem = Self::new(
            &Layer::instance(),
            &TensorDesc::dense(DType::F32, [0, 1]),
            Pass::Statistics,
        )?;
        let (view, is_placed) = (View { extent: len, ..View::default() }, false);
        problem.needs = OperandMap::default();
        for (operand, access) in
            [(Operand::Statistics, Access::Read), (Operand::RunningStatistics, Access::Update)]
        {
            problem.needs.insert(
                operand,
                OperandDesc { operand, access, dtype: None, view, is_placed, pixels: None },
            );
        }
        Ok(problem)
    }

    /// Whether some of the input's pixels may be left out of the statistics.
    #[inline]
    pub fn has_transparency(&self) -> bool {
        self.image_width.is_some() && self.need(Operand::Input).has_alpha()
    }

    /// The same problem with tensors that lie densely, in the order in which they are walked.
    pub fn with_dense_tensors(&self) -> Self {
        let mut dense = self.clone();
        for desc in dense.needs.values_mut().filter(|desc| desc.operand.is_tensor()) {
            desc.view = View::dense(&desc.stored(&self.geometry));
        }
        dense
    }

    /// A piece as a problem of its own, whose dims are some of this one's in another order and part.
    /// Only its views mean what they did.
    pub fn rearranged(&self, piece: &Piece, order: &[(usize, Part)]) -> Self {
        let (mut dims, mut parts) = ([1; MAX_DIMS], [Part::Groups; MAX_DIMS]);
        for (new, &(old, part)) in order.iter().enumerate() {
            (dims[new], parts[new]) = (piece.dims[old], part);
        }
        let size = Axes::of(parts.into_iter().zip(dims));
        let geometry = Geometry { size, scope: Scope::Sample, rank: order.len(), dims, parts };
        let mut new = Self { geometry, ..self.clone() };
        let views = new.needs.values_mut().map(|desc| &mut desc.view).chain(new.held.values_mut());
        for view in views
            .chain([&mut new.sets])
            .chain(new.padding.as_mut().map(|padding| &mut *padding.position))
        {
            let strides =
                std::array::from_fn(|dim| order.get(dim).map_or(0, |&(old, _)| view.strides[old]));
            *view = View { offset: view.addresses(piece).start, strides, ..*view };
        }
        new
    }

    /// Whether mean and variance are parameters.
    #[inline]
    pub fn frozen(&self) -> bool {
        matches!(self.layer.kind, Kind::Batch { .. })
    }

    #[inline]
    pub fn measure(&self) -> Measure {
        if let Kind::Axes { measure, .. } = self.layer.kind { measure } else { Measure::Deviation }
    }

    #[inline]
    pub fn centred(&self) -> bool {
        self.measure() == Measure::Deviation
    }

    /// Whether the pass reduces the input to moments.
    #[inline]
    pub fn computes_moments(&self) -> bool {
        !self.frozen()
            && matches!(self.pass, Pass::Forward | Pass::ForwardWithStatistics | Pass::Statistics)
    }

    /// Whether the pass writes the gradient of the input or of an addend.
    #[inline]
    pub fn reaches_input(&self) -> bool {
        reaches_input(&self.layer, self.pass)
    }

    /// Whether the pass reduces the gradient to sums for each set.
    #[inline]
    pub fn computes_sums(&self) -> bool {
        match self.pass {
            Pass::Backward(_) => self.reaches_input() && !self.frozen(),
            pass => matches!(pass, Pass::GradientSums(_)),
        }
    }

    /// Whether the pass must see all of a set before it can write any of it.
    #[cfg(feature = "cpu")]
    pub fn sums_over_sets(&self) -> bool {
        self.computes_moments() || self.computes_sums()
    }

    #[inline]
    pub fn is_backward(&self) -> bool {
        self.pass.is_backward()
    }

    /// Whether epsilon is above 0, but too small to hide squares that underflow.
    #[inline]
    pub fn has_tiny_eps(&self) -> bool {
        let eps = self.layer.eps;
        let beside_squares = if self.measure() == Measure::Length { eps * eps } else { eps };
        !self.frozen() && eps > 0.0 && beside_squares < LEAST_VARIANCE
    }

    /// How many of each set's elements are not padding, if the host can tell.
    pub fn valid_counts(&self) -> Option<impl Fn(usize) -> usize + Sync> {
        let Geometry { size, scope, .. } = self.geometry;
        let (lengths, each) = match (&self.layer.lengths, &self.padding) {
            (Some(Lengths::Values(lengths)), Some(padding)) => {
                (&lengths[..], padding.per_position * size.group)
            }
            (None, _) => (&[][..], 0),
            _ => return None,
        };
        let in_batch: usize = lengths.iter().map(|&length| length as usize * each).sum();
        let whole = self.geometry.set_len();
        Some(move |set: usize| match scope {
            _ if lengths.is_empty() => whole,
            Scope::Batch => in_batch,
            _ => lengths[set / size.groups] as usize * each,
        })
    }

    /// Whether the pass sums gradients for the scale or the bias.
    #[inline]
    pub fn sums_parameters(&self) -> bool {
        self.uses(Operand::GradScale) || self.uses(Operand::GradBias)
    }

    /// How to update running statistics, if this pass does.
    #[inline]
    pub fn running(&self) -> Option<Running> {
        let updates = matches!(
            self.pass,
            Pass::Forward | Pass::ForwardWithStatistics | Pass::NormalizeWithRunning
        );
        self.layer.running.filter(|_| updates)
    }

    #[inline]
    pub fn uses(&self, operand: Operand) -> bool {
        self.needs.contains(operand)
    }

    #[inline]
    pub fn need(&self, operand: Operand) -> &OperandDesc {
        self.needs.get(operand).expect("only operands that the pass uses are looked up")
    }

    /// Of an array that the caller gives or the layer holds.
    #[inline]
    pub fn view(&self, operand: Operand) -> Option<&View> {
        self.needs.get(operand).map(|desc| &desc.view).or_else(|| self.held.get(operand))
    }

    pub fn tensors(&self) -> impl Iterator<Item = &OperandDesc> + Clone {
        self.needs.values().filter(|desc| desc.operand.is_tensor())
    }

    /// Fails unless exactly the operands that the pass needs were given.
    #[inline]
    pub fn check_given(&self, given: OperandSet) -> Result<()> {
        if let Some(operand) = self.needs.keys.first_not_in(given) {
            return Err(Error::Missing(operand));
        }
        given.first_not_in(self.needs.keys).map_or(Ok(()), |operand| Err(Error::Unused(operand)))
    }
}

#[inline]
fn reaches_input(layer: &Layer, pass: Pass) -> bool {
    pass.gradients().input
        || (layer.addend_gradients && matches!(pass, Pass::Backward(_) | Pass::BackwardWithSums(_)))
}

/// The pass's tensors, with the input first.
#[inline]
fn tensors(layer: &Layer, pass: Pass) -> impl Iterator<Item = (Operand, Access)> {
    use Access::{Read, Write};
    let (wanted, applies, reaches_input) =
        (pass.gradients(), pass != Pass::Statistics, reaches_input(layer, pass));
    let forward = applies && !pass.is_backward();
    let all = [
        (true, Operand::Input, Read),
        (applies && layer.residual, Operand::Residual, Read),
        (forward, Operand::Output, Write),
        (pass.is_backward(), Operand::GradOutput, Read),
        (wanted.input, Operand::GradInput, Write),
        (wanted.residual, Operand::GradResidual, Write),
        (layer.addend, Operand::Addend, Read),
        (forward && layer.sum, Operand::Sum, Write),
        (reaches_input && layer.sum, Operand::GradSum, Read),
        (reaches_input && layer.addend_gradients && layer.addend, Operand::GradAddend, Write),
    ];
    all.into_iter().filter(|tensor| tensor.0).map(|(_, operand, access)| (operand, access))
}

/// Adds the parameters that are arrays, and their gradients.
#[inline]
fn list_params(
    layer: &Layer,
    pass: Pass,
    shape: &[usize],
    meaning: &Meaning,
    arrays: &mut SmallVec<Listed, 6>,
) -> Result<()> {
    let of_addend = layer.addend_gradients && reaches_input(layer, pass);
    for (operand, param) in layer.params().filter(|(_, param)| !param.is_scalar()) {
        if matches!((operand, param), (Operand::Mean | Operand::Var, Param::BufferPerSample(_))) {
            return Err(Error::Unsupported { operand, reason: "can differ only by channel" });
        }
        param.given().map_or(Ok(()), |dtype| checks::dtype(operand, dtype))?;
        let broadcast = Broadcast::new(operand, param, shape, meaning)?;
        if pass != Pass::Statistics || operand == Operand::BroadcastAddend {
            let given = param.given().map(|dtype| (Access::Read, dtype));
            arrays.push((operand, given, Some(broadcast.values()?)));
        }
        let gradient = match operand {
            Operand::Scale if pass.gradients().scale => Operand::GradScale,
            Operand::Bias if pass.gradients().bias => Operand::GradBias,
            Operand::BroadcastAddend if of_addend => Operand::GradBroadcastAddend,
            _ => continue,
        };
        let access = if layer.accumulates { Access::Update } else { Access::Write };
        arrays.push((gradient, Some((access, Some(DType::F32))), Some(broadcast.gradient()?)));
    }
    Ok(())
}
