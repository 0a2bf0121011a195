//! The command line, on files that the tests write.
#![cfg(feature = "cli")]

use std::process::{Command, Output};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

pub struct Folder(pub tempfile::TempDir);

impl Folder {
    /// With `x.npy`, of shape `[1, 2, 2]`, whose planes have means 2 and 20 and spreads 1 and 10.
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.npy(
            "x.npy",
            "<f4",
            false,
            "1, 2, 2",
            bytemuck::cast_slice(&[1f32, 3.0, 10.0, 30.0]),
        );
        folder
    }

    pub fn npy(&self, name: &str, descr: &str, fortran: bool, shape: &str, data: &[u8]) {
        let header = format!(
            "{{'descr': '{descr}', 'fortran_order': {}, 'shape': ({shape},), }}\n",
            if fortran { "True" } else { "False" }
        );
        let bytes =
            [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
                .concat();
        std::fs::write(self.0.path().join(name), bytes).unwrap();
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpunorm"));
        command.args(words.split(' ')).current_dir(self.0.path());
        command
    }

    pub fn succeed(&self, words: &str) -> String {
        let Output { status, stdout, stderr } = self.command(words).output().unwrap();
        assert!(status.success(), "{words}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    /// What a refusal says, on a machine with no adapter.
    pub fn refuse(&self, words: &str) -> String {
        let output =
            self.command(words).env("WGPU_ADAPTER_NAME", "no such adapter").output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(
            matches!(output.status.code(), Some(1 | 2)) && !said.contains("Usage"),
            "{words}: {said}"
        );
        said
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.0.path().join(name)).unwrap()
    }

    #[track_caller]
    pub fn assert_holds(&self, name: &str, expected: &[f32]) {
        let values: Vec<f32> = bytemuck::pod_collect_to_vec(
            SafeTensors::deserialize(&self.read("y.safetensors"))
                .unwrap()
                .tensor(name)
                .unwrap()
                .data(),
        );
        assert!(
            values.len() == expected.len()
                && values.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5 * (1.0 + b.abs())),
            "{name}: {values:?}"
        );
    }
}

#[test]
fn run_writes_results_statistics_and_what_ran() {
    let folder = Folder::new();
    for (options, ran) in [
        ("--device gpu --strategy split", "split"),
        ("--device gpu --strategy fused --limits downlevel", "fused"),
        ("--device cpu --in-place", "cpu"),
    ] {
        folder.npy(
            "rows.npy",
            "<f4",
            false,
            "1, 1, 4",
            bytemuck::cast_slice(&[1f32, 3.0, 3.0, 1.0]),
        );
        folder.succeed(&format!("run instance --input rows.npy --output y.safetensors --eps 0 --scale 2 --bias -1e-1 {options}"));
        folder.assert_holds("output", &[-2.1, 1.9, 1.9, -2.1]);
        folder.assert_holds("mean", &[2.0]);
        folder.assert_holds("var", &[1.0]);
        assert_eq!(
            SafeTensors::read_metadata(&folder.read("y.safetensors"))
                .unwrap()
                .1
                .metadata()
                .as_ref()
                .unwrap()["strategy"],
            ran
        );
    }
}

#[test]
fn outputs_can_be_read_again_and_may_replace_the_input() {
    let folder = Folder::new();
    folder.succeed("run instance --input x.npy --output x.npy --eps 0 --bias 5 --device cpu");
    folder.succeed("run layer --axis -2 --input x.npy --output y.safetensors --eps 0 --device cpu");
    folder.assert_holds("mean", &[5.0]);
    folder.succeed("run rms --input y.safetensors:output --output y.safetensors --eps 0 --activation relu6 --scale 7 --device cpu");
    folder.assert_holds("output", &[0.0, 6.0, 0.0, 6.0]);
}

#[test]
fn a_training_step_writes_running_statistics_and_gradients() {
    let folder = Folder::new();
    folder.npy("ones.npy", "<f8", false, "1, 2, 1", bytemuck::cast_slice(&[1f64; 2]));
    folder.succeed("run batch --training --momentum 0.5 --input x.npy --grad-output x.npy --mean ones.npy --var ones.npy --bias ones.npy --output y.safetensors --device cpu");
    folder.assert_holds("running_mean", &[1.5, 10.5]);
    folder.assert_holds("running_var", &[1.5, 100.5]);
    folder.assert_holds("grad_bias", &[4.0, 40.0]);
}

#[test]
fn an_addend_joins_the_input_before_anything_is_rounded() {
    let folder = Folder::new();
    let doubles =
        |values: [f64; 4]| values.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>();
    folder.npy("wide.npy", "<f8", false, "2, 2", &doubles([1e12, 1e12 + 1.0, 5.0, 5.0]));
    folder.npy("narrow.npy", "|u1", false, "2, 2", &[0, 1, 5, 5]);
    folder.npy("add.npy", "|i1", false, "2, 2", &[0, 1, 4, 0]);
    folder.npy("row.npy", "|i1", false, "2", &[3, 0]);
    for (input, first) in [("wide", [1e12; 2]), ("narrow", [0.0, 2.0])] {
        let run =
            format!("run layer --input {input}.npy --output y.safetensors --eps 0 --in-place");
        folder.succeed(&format!("{run} --add add.npy"));
        folder.assert_holds("output", &[-1.0, 1.0, 1.0, -1.0]);
        folder.assert_holds("sum", &[first[0], first[1], 9.0, 5.0]);
        folder.succeed(&format!("{run} --add row.npy"));
        folder.assert_holds("output", &[1.0, -1.0, 1.0, -1.0]);
    }
    folder.npy("stamps.npy", "<i8", false, "2", bytemuck::bytes_of(&[(1i64 << 60) + 3, 1 << 60]));
    folder.succeed("run layer --input wide.npy --output y.safetensors --eps 0 --add stamps.npy");
    folder.assert_holds("output", &[1.0, -1.0, 1.0, -1.0]);
    folder.npy("huge.npy", "<f8", false, "2, 2", &doubles([3e38; 4]));
    let refuse = |words| folder.refuse(&format!("run l2 --input huge.npy --output y.npy {words}"));
    assert!(refuse("--add huge.npy").contains("past the range of f32"));
    assert!(refuse("--eps 1e14").contains("--eps is too large"));
}

#[test]
fn files_give_one_result_however_they_were_saved() {
    let folder = Folder::new();
    let forms: [(&str, bool, Vec<u8>); 4] = [
        ("<f4", true, [1f32, 10.0, 3.0, 30.0].iter().flat_map(|x| x.to_le_bytes()).collect()),
        (">f8", false, [1f64, 3.0, 10.0, 30.0].iter().flat_map(|x| x.to_be_bytes()).collect()),
        (">i2", false, [-1i16, 5, 10, 30].iter().flat_map(|x| x.to_be_bytes()).collect()),
        ("|u1", false, vec![1, 3, 10, 30]),
    ];
    for (descr, fortran, data) in forms {
        folder.npy("X.NPY", descr, fortran, "1, 2, 2", &data);
        folder.succeed("run instance --input X.NPY --output y.safetensors --eps 0 --device cpu");
        folder.assert_holds("mean", &[2.0, 20.0]);
        folder.assert_holds("output", &[-1.0, 1.0, -1.0, 1.0]);
    }
}

#[test]
fn refusals_name_the_option_and_leave_the_output_alone() {
    let folder = Folder::new();
    folder.npy("short.npy", "<f4", false, "1000000, 1000000", &[0; 8]);
    folder.npy("three.npy", "<i8", false, "3", &[0; 24]);
    folder.npy("long.npy", "|u1", false, "1", &[3]);
    std::fs::write(folder.0.path().join("y.safetensors"), "precious").unwrap();
    let refusals = [
        ("instance --input short.npy", "--input short.npy: the file is cut short"),
        ("instance --input y.safetensors:x", "not a valid .safetensors"),
        ("instance --input three.npy", "--input: the tensor has rank 1"),
        ("instance --input x.npy --scale three.npy", "--scale: scale has shape [3]"),
        ("instance --input x.npy --add three.npy", "--add: "),
        ("rms --input x.npy --axes 0,2", "--axes: the axes [0, 2]"),
        ("rms --input x.npy --grad-output x.npy --grad-sum x.npy", "--grad-sum needs an --add"),
        ("l2 --input x.npy --in-place --output-dtype f16", "--in-place needs"),
        ("instance --input x.npy --residual three.npy", "--residual has shape [3]"),
        ("instance --input x.npy --lengths long.npy", "--lengths: sample 0 has length 3"),
        ("instance --input x.npy --eps -1", "--eps"),
        ("instance --input x.npy --groups 2", "--groups applies only"),
        ("instance --input x.npy --layout hwc", "--layout"),
        ("instance --input x.npy --in-place --grad-output x.npy", "--in-place"),
        ("instance --input x.npy --device gpu", "--device: no GPU adapter"),
        ("batch --input x.npy", "--var"),
        ("group", "--input"),
    ];
    for (words, cause) in refusals {
        let said = folder.refuse(&format!("run {words} --output y.safetensors"));
        assert!(said.contains(cause), "{words}: {said}");
        assert_eq!(folder.read("y.safetensors"), b"precious");
    }
    assert_eq!(std::fs::read_dir(folder.0.path()).unwrap().count(), 5);
}

#[test]
fn checkpoints_and_read_only_files_are_not_replaced() {
    let folder = Folder::new();
    let view = || TensorView::new(Dtype::F32, vec![2], &[0; 8]).unwrap();
    let metadata = Some([("strategy".into(), "ddp".into())].into());
    let model = safetensors::serialize([("norm.bias", view()), ("a", view())], metadata).unwrap();
    std::fs::write(folder.0.path().join("model.safetensors"), &model).unwrap();
    let said = folder.refuse("run instance --input x.npy --bias model.safetensors:norm.bias --output ./model.safetensors");
    assert!(
        said.contains("other tensors would be lost") && folder.read("model.safetensors") == model,
        "{said}"
    );
    let said = folder
        .refuse("run instance --input x.npy --bias model.safetensors:norm.bais --output y.npy");
    assert!(said.contains(r#"such as ["norm.bias""#), "{said}");

    let path = folder.0.path().join("x.npy");
    let mut permissions = path.metadata().unwrap().permissions();
    permissions.set_readonly(true);
    std::fs::set_permissions(path, permissions).unwrap();
    assert!(folder.refuse("run instance --input x.npy --output x.npy").contains("read-only"));
}

#[test]
fn without_an_adapter_auto_picks_the_cpu() {
    let output = Folder::new()
        .command("devices")
        .env("WGPU_ADAPTER_NAME", "no such adapter")
        .output()
        .unwrap();
    assert!(String::from_utf8(output.stdout).unwrap().contains("auto  CPU"));
}

#[test]
fn bench_and_check_report() {
    let folder = Folder::new();
    for (options, ran) in [
        ("--device gpu --strategy split", "split"),
        ("--device gpu --slices --strategy fused", "fused"),
        ("--device cpu", "cpu"),
    ] {
        let row: serde_json::Value = serde_json::from_str(
            &folder.succeed(&format!("bench instance --shape 2,4,64 --json --rounds 1 {options}")),
        )
        .unwrap();
        assert_eq!(row["strategy"], ran);
        assert_eq!(row["bytes_moved"], 2048 * if ran == "split" { 3 } else { 2 });
        assert!(row["micros"].as_f64() > Some(0.0) && row["copy_micros"].as_f64() > Some(0.0));
    }
    assert!(folder.succeed("check --device cpu").ends_with(" passed, 0 failed\n"));
}

#[test]
fn bench_tunes_and_takes_its_choice_back() {
    let (folder, words) = (Folder::new(), "bench rms --shape 8,64 --json --rounds 1 --device gpu");
    let rows = |options: &str| -> Vec<serde_json::Value> {
        folder
            .succeed(&format!("{words} {options}"))
            .lines()
            .map(|line| line.parse().unwrap())
            .collect()
    };
    let [candidates @ .., tuned] = &rows("--tune --budget 0.5")[..] else { panic!() };
    assert_eq!(tuned["asked"], "tuned");
    assert!(candidates.iter().any(|row| row["asked"] == tuned["choice"]));
    assert_eq!(
        rows(&format!("--tuning {}", tuned["choice"].as_str().unwrap()))[0]["choice"],
        tuned["choice"]
    );
    assert!(
        folder.refuse("bench rms --shape 8,64 --tune --device cpu").contains("--tune: the CPU")
    );
}

#[test]
fn explain_needs_no_device_and_no_memory() {
    let folder = Folder::new();
    let explain = |options: &str| {
        let output = folder
            .command(&format!("explain {options}"))
            .env("WGPU_ADAPTER_NAME", "no such adapter")
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let plan: serde_json::Value =
        explain("instance --shape 1,4,1000000 --dtype f16 --json --wgsl --strategy split")
            .parse()
            .unwrap();
    let program = plan["program"].as_array().unwrap();
    let kernels: Vec<_> =
        program.iter().map(|dispatch| dispatch["kernel"].as_str().unwrap()).collect();
    assert_eq!(kernels, ["compute_mean_var", "merge", "normalize"]);
    assert_eq!(
        program.iter().map(|dispatch| dispatch["bytes_moved"].as_u64().unwrap()).sum::<u64>(),
        24_000_000
    );
    assert_eq!((&plan["bytes_moved"], &plan["dispatches"]), (&24_000_000.into(), &3.into()));
    program.iter().for_each(|dispatch| {
        drop(naga::front::wgsl::parse_str(dispatch["wgsl"].as_str().unwrap()).unwrap())
    });

    assert!(explain("rms --shape 10000000,4096 --tuning mobile").contains("1. fused_rows: "));
    assert!(folder.refuse("explain group --groups 3 --shape 1,4,4").contains("--groups"));
    assert!(folder.refuse("explain rms --shape 4 --tuning fastest").contains("--tuning"));
}
