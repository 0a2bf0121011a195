//! Links the WESL files in `shaders/` into the WGSL module of one [`Shader`].
//!
//! WESL resolves imports and `@if`. What is generated here is only the value of each `override`, the
//! access mode or format of each binding, and the unrolling of loops that count up to such a value.

use std::borrow::Cow;
use std::collections::HashMap;

use wesl::error::{Diagnostic, ResolveError};
use wesl::pass::{self, CompilerDriver, Module, UsedItems};
use wesl::syntax::{
    CompoundStatement, Declaration, DeclarationKind, Expression, GlobalDeclaration,
    LiteralExpression, ModulePath, Statement, StatementNode, TranslationUnit,
};
use wesl::{Features, Mangler, Resolver};

use super::kernel::{Flag, Format, Kernel, OperandUse, Role, Spread, Stage, TermUse};
use super::program::{Cell, Declaration as Binding, Shader};
use crate::DType;
use crate::pixels::Pixels;

macro_rules! files {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../../shaders/", $path, ".wesl")))),*]
    };
}

#[rustfmt::skip]
const FILES: &[(&str, &str)] = files![
    "compute_mean_var", "merge", "normalize", "fused_rows", "fused_columns", "cooperative",
    "update_running", "blend", "copy",
    "formats/bytes", "formats/srgb", "formats/bfloat16", "formats/float16", "formats/halves", "formats/single",
    "parts/activation", "parts/backward", "parts/cells", "parts/columns", "parts/float",
    "parts/formula", "parts/forward", "parts/gradient_sums", "parts/held", "parts/integer", "parts/job",
    "parts/moments", "parts/operand", "parts/pixels", "parts/reduction", "parts/rows", "parts/team",
    "parts/team_merge", "parts/variant", "parts/walk",
];

fn file(path: &str) -> Option<&'static str> {
    FILES.iter().find(|file| file.0 == path).map(|file| file.1)
}

impl Shader {
    /// The name of its only entry point, and of its file in `shaders/`.
    pub fn entry_point(&self) -> &'static str {
        self.kernel.stage.name()
    }

    /// Invocations in a workgroup.
    pub fn workgroup_size(&self) -> u32 {
        self.kernel.shape.workgroup as u32
    }

    /// The whole text, with the guards that this back end's compilers need. The workgroup memory
    /// need not be zeroed.
    pub fn wgsl(&self, backend: wgpu::Backend) -> String {
        let guard = (backend == wgpu::Backend::Gl).then(|| Flag::RegroupsSums.name().into());
        let flags = self.flags().into_iter().chain(guard).map(|flag| (flag, true.into())).collect();
        let features = Features { flags, ..Features::default() };
        let main = "package::kernel".parse().expect("the path is valid");
        let linked = Files { shader: self, main, features }.compile();
        linked
            .unwrap_or_else(|error| panic!("the shaders link for every variant: {error}"))
            .syntax
            .to_string()
    }

    /// The same for an executor that numbers bindings itself. They count from 0 in the order of
    /// [`Dispatch::bindings`](crate::Dispatch::bindings), and the uniform buffer comes last. The entry point
    /// uses all of them, so a layout can be derived from it.
    pub fn wgsl_in_order(&self, backend: wgpu::Backend) -> String {
        let is_bound = |(access, binding): &(&OperandUse, Option<Binding>)| {
            binding.is_some_and(|own| own.owner == access.role)
        };
        let numbers =
            self.operands().filter(is_bound).map(|(access, _)| access.role.binding()).chain([0]);
        // The suffix keeps a new number from being taken for an old one.
        numbers.enumerate().fold(self.wgsl(backend), |text, (new, old)| {
            text.replace(&format!("@binding({old})"), &format!("@binding({new}u)"))
        })
    }

    fn operands(&self) -> impl Iterator<Item = (&OperandUse, Option<Binding>)> {
        self.kernel.operands.iter().zip(self.declarations.iter().copied())
    }

    /// The `@if` flags that are set, which say what paths it has. `shaders/parts/variant.wesl`
    /// explains them.
    pub fn flags(&self) -> Vec<String> {
        let Kernel { shape, flags, shuffles, .. } = *self.kernel;
        let masks = self.kernel.stage != Stage::Normalize && self.kernel.has_masks();
        let of_shape = [
            ("masks", masks),
            ("columns", shape.columns),
            ("ragged", shape.ragged),
            ("subgroups", shuffles > 0),
        ];
        let of_shape = of_shape.into_iter().filter(|flag| flag.1).map(|flag| flag.0);
        let mut all: Vec<String> =
            flags.iter().map(|flag| flag.name()).chain(of_shape).map(String::from).collect();
        for (access, binding) in self.operands() {
            let (name, cell) = (access.role.name(), binding.map(|binding| binding.cell));
            let dtype = if let Format::Float(dtype) = access.format { dtype } else { DType::F32 };
            let own = [
                (&*dtype.to_string(), true),
                ("scalar", access.spread == Spread::Scalar),
                ("splat", access.spread == Spread::Splat),
                ("dense", access.spread == Spread::Dense),
                ("contiguous", access.spread == Spread::Contiguous),
                (
                    "records",
                    access.format == Format::Record
                        && matches!(access.role, Role::Scale | Role::Bias),
                ),
                ("texture", access.is_texture()),
                ("layered", matches!(cell, Some(Cell::Texel(Some(_))))),
                ("pixel", access.spread == Spread::Pixel && !access.is_texture()),
                ("channels", access.spread == Spread::Channels),
                ("interleaved", access.spread == Spread::Interleaved),
                ("planar", access.spread == Spread::Planar),
                ("alpha", access.pixels.is_some_and(Pixels::has_alpha)),
                ("unorm", access.pixels.is_some() && dtype == DType::U8),
                ("srgb", access.pixels.is_some_and(|own| own.format().is_srgb())),
                ("reversed", access.pixels.is_some_and(Pixels::is_reversed)),
                ("parts_words", access.width < 4),
                ("starts_at_zero", access.starts_at_zero),
                ("varies", access.varies),
                ("atomic", cell == Some(Cell::Atomic)),
                ("words", cell == Some(Cell::Word)),
                ("pairs", cell == Some(Cell::Pair)),
                (
                    "whole",
                    access.width > 4 && cell.is_some_and(|cell| cell.bytes() == access.width),
                ),
            ]
            .map(|(flag, is_set)| is_set.then(|| format!("{name}_{flag}")));
            all.extend(own.into_iter().flatten().chain([name.into()]));
        }
        all
    }

    /// The values of the `override`s that are numbers.
    fn constants(
        &self,
        operand: Option<(&OperandUse, Option<Binding>)>,
    ) -> HashMap<&'static str, usize> {
        let Kernel { stage, shape, shuffles, ref operands, .. } = *self.kernel;
        let through_memory = (shape.team >> shuffles).ilog2();
        let levels = through_memory.div_ceil(3);
        let stored = (1..=if stage == Stage::Normalize { shape.slots } else { 4 })
            .rfind(|stored| shape.slots % stored == 0)
            .unwrap_or(1);
        // A streaming kernel takes up to four batches, and padding may hide any part of one. In a tiny
        // set, an outlier would weigh so much in a sample that the squares could overflow.
        let samples_all = stage == Stage::ComputeMeanVar
            || shape.team * shape.slots <= 4
            || self.kernel.has_masks();
        // Down columns, each lane is a set and needs slots of its own.
        let by_slots = if shape.columns { (shape.slots / 3).max(1) } else { 4 };
        let sample_period =
            if samples_all { 1 } else { 1 << by_slots.min(shape.quad_lanes()).ilog2() };
        let terms = operands.iter().flat_map(|access| &access.terms).map(|term| term.index);
        let bundled = operands.iter().find(|access| access.spread.is_bundled());
        let mut all = HashMap::from([
            ("WORKGROUP", shape.workgroup),
            ("LANES", shape.lanes),
            ("QUADS", shape.lanes.div_ceil(4)),
            ("QUAD_LANES", shape.quad_lanes()),
            ("TEAM", shape.team),
            ("SLOTS", shape.slots),
            ("FULL_SLOTS", shape.full_slots),
            ("SAMPLE_PERIOD", sample_period),
            ("STORED_SLOTS", stored),
            ("BUNDLE", bundled.map_or(1, |access| 4 / access.format.size())),
            ("STORE_TURNS", shape.slots / stored),
            ("SPACING", shape.spacing()),
            ("SHUFFLES", shuffles as usize),
            ("LEVELS", levels as usize),
            ("RADIX", 1 << through_memory.div_ceil(levels.max(1))),
            ("JOB_TERMS", usize::from(terms.max().unwrap_or(0)) + 1),
        ]);
        if let Some((OperandUse { role, terms, width, .. }, binding)) = operand {
            let layer = if let Some(Binding { cell: Cell::Texel(Some(layer)), .. }) = binding {
                layer
            } else {
                0
            };
            all.extend([
                ("LAYER", layer as usize),
                ("NUMBER", *role as usize),
                ("TERMS", terms.len()),
                ("WORDS", width.div_ceil(4)),
            ]);
        }
        all
    }

    /// The operand that a module is a copy for.
    fn operand_of(&self, path: &ModulePath) -> Option<(&OperandUse, Option<Binding>)> {
        let [folder, name] = &path.components[..] else { return None };
        let is_copy = matches!(&**folder, "operands" | "elements" | "cells");
        self.operands().find(|(access, _)| is_copy && access.role.name() == name)
    }

    fn kernel_text(&self) -> Option<String> {
        let mut text = file(self.kernel.stage.name())?.to_owned();
        for &Binding { owner, writable, .. } in self.declarations.iter().flatten() {
            let declared = |writable| {
                format!(
                    "{}> {}_buffer:",
                    if writable { "read_write" } else { "read" },
                    owner.name()
                )
            };
            text = text.replace(&declared(!writable), &declared(writable));
        }
        for (access, binding) in self.operands().filter(|(access, _)| access.is_texture()) {
            text = match (access.pixels, binding.map(|own| own.cell)) {
                (Some(pixels), _) if access.written => {
                    text.replace("rgba8unorm", pixels.storage_name())
                }
                (_, Some(Cell::Texel(Some(_)))) => text.replace("texture_2d<", "texture_2d_array<"),
                _ => text,
            };
        }
        Some(text)
    }
}

/// The files of `shaders/`, as one shader sees them.
struct Files<'a> {
    shader: &'a Shader,
    main: ModulePath,
    features: Features,
}

impl Resolver for Files<'_> {
    fn resolve_source<'a>(&'a self, path: &ModulePath) -> Result<Cow<'a, str>, ResolveError> {
        let name = path.components.join("/");
        let text = match self.shader.operand_of(path) {
            Some((access, binding)) => {
                let template = match &*path.components[0] {
                    "cells" => "parts/cells",
                    "operands" if access.spread.is_of_pixels() => "parts/pixels",
                    _ => "parts/operand",
                };
                let owner = binding.map_or(access.role, |binding| binding.owner).name();
                file(template).map(|text| {
                    let text = text.replace("this_buffer", &format!("{owner}_buffer"));
                    text.replace("this", access.role.name()).into()
                })
            }
            None if name == "kernel" => self.shader.kernel_text().map(Cow::from),
            None => file(&name).map(Cow::from),
        };
        text.ok_or_else(|| ResolveError::ModuleNotFound(path.clone(), "not in this variant".into()))
    }
}

impl CompilerDriver for Files<'_> {
    fn main_path(&self) -> &ModulePath {
        &self.main
    }

    fn load_module(&mut self, path: &ModulePath) -> Result<TranslationUnit, wesl::Error> {
        let source = self.resolve_source(path)?;
        let located = |error| Diagnostic::from(error).with_source(source.to_string());
        let mut module: TranslationUnit = source.parse().map_err(located)?;
        let operand = self.shader.operand_of(path);
        let constants = self.shader.constants(operand);
        for declaration in &mut module.global_declarations {
            match declaration.node_mut() {
                GlobalDeclaration::Declaration(constant)
                    if constant.kind == DeclarationKind::Override =>
                {
                    let value = match constants.get(constant.ident.name().as_str()) {
                        Some(&value) => number(value),
                        None => term_uses(operand.map_or(&[], |(access, _)| &access.terms)),
                    };
                    (constant.kind, constant.initializer) =
                        (DeclarationKind::Const, Some(value.into()));
                }
                GlobalDeclaration::Function(function) => {
                    unroll_within(&mut function.body, &constants)
                }
                _ => {}
            }
        }
        pass::condcomp(&mut module, &self.features)?;
        pass::retarget_idents(&mut module);
        Ok(module)
    }

    fn link(
        &self,
        modules: &mut Vec<Module>,
        used: &UsedItems,
    ) -> Result<TranslationUnit, wesl::Error> {
        pass::retarget_modules(modules, used, self);
        // Drivers cache by the text, which must not depend on the order of a hash map.
        modules.sort_by_cached_key(|module| (module.path != self.main, module.path.to_string()));
        for module in &mut modules[1..] {
            pass::mangle(&mut module.syntax, &module.path, &ByModule);
        }
        Ok(pass::link(modules, Some(used)))
    }
}

fn number(value: usize) -> Expression {
    LiteralExpression::U32(value as u32).into()
}

fn term_uses(terms: &[TermUse]) -> Expression {
    let each = terms.iter().map(|TermUse { index, coordinate, divides, wraps, scales }| {
        format!("TermUse({index}, {coordinate}, {divides}, {wraps}, {scales})")
    });
    let text = format!("array({})", each.collect::<Vec<_>>().join(", "));
    text.parse().expect("this is an expression")
}

/// Replaces each `for (var i = 0u; i < CONSTANT; i++)` by a copy of its body for every `i`. wgpu adds
/// a guard to every loop, which can stop a driver from doing that.
fn unroll_within(block: &mut CompoundStatement, constants: &HashMap<&str, usize>) {
    for statement in &mut block.statements {
        match statement.node_mut() {
            Statement::Compound(inner) => unroll_within(inner, constants),
            Statement::Loop(repeated) => unroll_within(&mut repeated.body, constants),
            Statement::For(repeated) => unroll_within(&mut repeated.body, constants),
            Statement::If(choice) => {
                unroll_within(&mut choice.if_clause.body, constants);
                choice
                    .else_clause
                    .iter_mut()
                    .for_each(|other| unroll_within(&mut other.body, constants));
            }
            _ => {}
        }
        if let Some(copies) = unrolled(statement, constants) {
            *statement = copies;
        }
    }
}

fn unrolled(statement: &Statement, constants: &HashMap<&str, usize>) -> Option<StatementNode> {
    let Statement::For(repeated) = statement else { return None };
    let Statement::Declaration(counter) = repeated.initializer.as_deref()? else { return None };
    let Expression::Binary(test) = repeated.condition.as_deref()? else { return None };
    let Expression::TypeOrIdentifier(end) = test.right.node() else { return None };
    let count = *constants.get(end.ident.name().as_str())?;
    let copy = |index| {
        let (kind, initializer) = (DeclarationKind::Const, Some(number(index).into()));
        let mut body = repeated.body.clone();
        let counter = Declaration { kind, initializer, ..counter.clone() };
        body.statements.insert(0, Statement::Declaration(counter).into());
        Statement::Compound(body).into()
    };
    let statements = (0..count).map(copy).collect();
    Some(
        Statement::Compound(CompoundStatement {
            attributes: repeated.attributes.clone(),
            statements,
        })
        .into(),
    )
}

/// Names an item after its file, or its operand, so that the linked module still reads well.
struct ByModule;

impl Mangler for ByModule {
    fn mangle(&self, path: &ModulePath, item: &str) -> String {
        match &path.components[..] {
            [folder, name] if folder == "cells" || folder == "elements" => {
                format!("{name}_{folder}_{item}")
            }
            components => format!("{}_{item}", components.last().map_or("", String::as_str)),
        }
    }
}
