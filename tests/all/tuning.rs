//! Any tuning gives right results, and the tuner's choice can be kept.

use std::time::Duration;

use gpunorm::reference::{Arrangement, Case, Kind};
use gpunorm::{Aliasing, Choice, DType, Error, Layer, Layout, Pass, Strategy, TensorDesc, Tuning};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::Strategy as Draw;

use crate::draws::{any_case, draws};
use crate::support::{assert_right_on_buffers, gpu};

fn any_preset() -> impl Draw<Value = Choice> {
    let strategy =
        select(vec![Strategy::Auto, Strategy::Split, Strategy::Fused, Strategy::Cooperative]);
    (strategy, select(&Tuning::PRESETS[..]))
        .prop_map(|(strategy, (_, tuning))| Choice { strategy, tuning })
}

/// Where the tuner may get in a few steps.
fn any_candidate() -> impl Draw<Value = Choice> {
    (any_preset(), any::<[usize; 6]>()).prop_map(|(preset, steps)| {
        steps.iter().fold(preset, |choice, step| {
            choice.variations().nth(step % choice.variations().count()).unwrap()
        })
    })
}

/// Whatever a user may type: each field is the preset's, 0, huge, or any number between.
fn any_choice() -> impl Draw<Value = Choice> {
    let number =
        (0..12, any::<usize>()).prop_map(|(bits, low)| (1usize << bits) + low % (1usize << bits));
    let field = prop_oneof![6 => Just(None), 1 => select(vec![Some(0), Some(usize::MAX)]), 3 => number.prop_map(Some)];
    (any_preset(), prop::collection::vec(field, 64)).prop_map(|(mut choice, values)| {
        choice
            .tuning
            .fields()
            .zip(values)
            .for_each(|((_, field), value)| *field = value.unwrap_or(*field));
        choice
    })
}

proptest! {
    #![proptest_config(draws(30))]

    #[test]
    fn every_candidate_matches_f64(case in any_case(), choice in any_candidate()) {
        assert_right_on_buffers(&gpu().with_choice(choice), &case, Arrangement::default());
    }

    #[test]
    fn any_tuning_matches_f64(case in any_case(), choice in any_choice()) {
        assert_right_on_buffers(&gpu().with_choice(choice), &case, Arrangement::default());
    }
}

proptest! {
    #[test]
    fn a_choice_survives_printing(choice in any_choice()) {
        prop_assert_eq!(choice.to_string().parse(), Ok(choice));
    }
}

#[test]
fn a_wrong_choice_names_its_wrong_part() {
    for (text, part) in
        [("fused,slot=4", "slot=4"), ("slots=-1", "slots=-1"), ("fast", "fast"), ("", "")]
    {
        assert_eq!(text.parse::<Choice>(), Err(Error::Choice(part.into())));
    }
    assert_eq!(
        " split , mobile\r\n".parse(),
        Ok(Choice { strategy: Strategy::Split, tuning: Tuning::MOBILE })
    );
}

#[test]
fn the_tuned_plan_is_a_candidate_and_can_be_planned_again() {
    let case = Case::new(Kind::Instance, DType::F16, Layout::Nchw, &[2, 8, 512]).with_backward();
    let (layer, tensor, apart) = (case.layer_on_buffers(), case.tensor(), Aliasing::default());
    for (pass, seconds) in case.passes().zip([0, 2]) {
        let tuned =
            gpu().tune_blocking(&layer, &tensor, pass, Duration::from_secs(seconds)).unwrap();
        let programs: Vec<_> =
            tuned.candidates.iter().map(|own| own.plan.program(&apart)).collect();
        assert!(tuned.candidates.iter().all(|own| own.micros > 0.0));
        assert_eq!(programs.iter().filter(|&own| *own == tuned.plan.program(&apart)).count(), 1);

        let again = gpu().with_choice(tuned.plan.choice().to_string().parse().unwrap());
        assert!(
            again.plan(&layer, &tensor, pass).unwrap().program(&apart)
                == tuned.plan.program(&apart)
        );
        assert_right_on_buffers(&again, &case, Arrangement::default());
    }
}

#[test]
fn an_empty_tensor_has_nothing_to_tune() {
    let tensor = TensorDesc::nchw(DType::F32, [0, 4, 4]);
    let tuned = gpu().tune_blocking(&Layer::instance(), &tensor, Pass::Forward, Duration::MAX);
    assert!(tuned.unwrap().candidates.is_empty());
}
