// Package gosdk drives a VMM through firecracker-go-sdk.
//
// FIRECRACKER is the path of the VMM, and KERNEL that of the guest in tests/bare.
package gosdk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
)

const (
	sectorBytes = 512
	// The guest fills sector 0 with ones, waits for a console byte, fills sector 1 with twos and resets.
	script = "bare=request,kind=1,sector=0,bytes=512,fill=1/wait/request,kind=1,sector=1,bytes=512,fill=2"
	// Only a test that fails waits this long.
	patience = 3 * time.Minute
)

func TestGuestContinuesInANewProcess(t *testing.T) {
	// The SDK gives a request half a second, which a busy machine can miss.
	t.Setenv("FIRECRACKER_GO_SDK_REQUEST_TIMEOUT_MILLISECONDS", "180000")
	t.Setenv("FIRECRACKER_GO_SDK_INIT_TIMEOUT_SECONDS", "180")
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()

	dir := t.TempDir()
	disk := filepath.Join(dir, "disk")
	memory := filepath.Join(dir, "memory")
	state := filepath.Join(dir, "state")
	must(t, "make the disk", os.WriteFile(disk, sectors(0, 0), 0o600))

	first := start(ctx, t, sdk.Config{
		SocketPath:      filepath.Join(dir, "first"),
		KernelImagePath: pathFrom(t, "KERNEL"),
		KernelArgs:      script,
		Drives:          sdk.NewDrivesBuilder(disk).Build(),
		MachineCfg:      models.MachineConfiguration{VcpuCount: sdk.Int64(1), MemSizeMib: sdk.Int64(64)},
	}, beforeBoot(exchangeMetadata))
	first.awaitDisk(ctx, t, disk, sectors(1, 0))
	first.expectState(ctx, t, models.InstanceInfoStateRunning)

	must(t, "pause", first.PauseVM(ctx))
	first.expectState(ctx, t, models.InstanceInfoStatePaused)
	must(t, "create the snapshot", first.CreateSnapshot(ctx, memory, state))
	must(t, "stop", first.StopVMM())
	// The SDK stops a VMM with SIGTERM, so any exit status will do.
	_ = first.Wait(ctx)
	must(t, "wait for the first VMM to end", ctx.Err())

	// A guest that began again would fill sector 0 a second time.
	must(t, "clear the disk", os.WriteFile(disk, sectors(0, 0), 0o600))

	second := start(ctx, t, sdk.Config{SocketPath: filepath.Join(dir, "second")}, sdk.WithSnapshot(memory, state))
	second.expectState(ctx, t, models.InstanceInfoStatePaused)
	must(t, "resume", second.ResumeVM(ctx))
	_, err := second.input.WriteString("\n")
	must(t, "write to the console", err)
	must(t, "wait for the guest to end", second.Wait(ctx))
	if contents := read(t, disk); !bytes.Equal(contents, sectors(0, 2)) {
		t.Fatalf("the restored guest left this on the disk:\n%x", contents)
	}
}

func beforeBoot(action func(context.Context, *sdk.Machine) error) sdk.Opt {
	return func(vm *sdk.Machine) {
		vm.Handlers.FcInit = vm.Handlers.FcInit.Append(sdk.Handler{Name: "test", Fn: action})
	}
}

// exchangeMetadata must come before the boot: Firecracker then drops metadata that no network
// interface serves, and a tap would take privileges.
func exchangeMetadata(ctx context.Context, vm *sdk.Machine) error {
	if err := vm.SetMetadata(ctx, map[string]string{"name": "one", "zone": "a"}); err != nil {
		return err
	}
	if err := vm.UpdateMetadata(ctx, map[string]string{"zone": "b"}); err != nil {
		return err
	}
	var metadata map[string]string
	if err := vm.GetMetadata(ctx, &metadata); err != nil {
		return err
	}
	if want := (map[string]string{"name": "one", "zone": "b"}); !reflect.DeepEqual(metadata, want) {
		return fmt.Errorf("the metadata is %v, not %v", metadata, want)
	}
	return nil
}

// A machine is a running VMM and the input of its console.
type machine struct {
	*sdk.Machine
	input *os.File
}

func start(ctx context.Context, t *testing.T, config sdk.Config, options ...sdk.Opt) machine {
	t.Helper()
	// Users install the VMM under the name that the SDK looks for.
	program := filepath.Join(t.TempDir(), "firecracker")
	must(t, "link the VMM", os.Symlink(pathFrom(t, "FIRECRACKER"), program))

	stdin, input, err := os.Pipe()
	must(t, "make a pipe", err)
	defer stdin.Close()
	t.Cleanup(func() { input.Close() })

	// The end of the context kills the VMM.
	command := sdk.VMCommandBuilder{}.
		WithBin(program).
		WithSocketPath(config.SocketPath).
		WithStdin(stdin).
		WithStdout(os.Stdout).
		WithStderr(os.Stderr).
		Build(ctx)
	vm, err := sdk.NewMachine(ctx, config, append(options, sdk.WithProcessRunner(command))...)
	must(t, "configure the machine", err)
	t.Cleanup(func() { _ = vm.StopVMM() })
	must(t, "start the machine", vm.Start(ctx))
	return machine{vm, input}
}

func (m machine) awaitDisk(ctx context.Context, t *testing.T, path string, want []byte) {
	t.Helper()
	for !bytes.Equal(read(t, path), want) {
		moment, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		err := m.Wait(moment)
		cancel()
		must(t, "wait for the guest's write", ctx.Err())
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("the VMM ended before the guest's write: %v", err)
		}
	}
}

func (m machine) expectState(ctx context.Context, t *testing.T, want string) {
	t.Helper()
	info, err := m.DescribeInstanceInfo(ctx)
	must(t, "describe the machine", err)
	if state := sdk.StringValue(info.State); state != want {
		t.Fatalf("the machine is %q, not %q", state, want)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	contents, err := os.ReadFile(path)
	must(t, "read "+path, err)
	return contents
}

// sectors returns one sector full of each byte.
func sectors(fills ...byte) []byte {
	var contents []byte
	for _, fill := range fills {
		contents = append(contents, bytes.Repeat([]byte{fill}, sectorBytes)...)
	}
	return contents
}

func pathFrom(t *testing.T, variable string) string {
	t.Helper()
	value := os.Getenv(variable)
	if value == "" {
		t.Fatalf("%s is not set", variable)
	}
	path, err := filepath.Abs(value)
	must(t, "resolve "+variable, err)
	return path
}

func must(t *testing.T, action string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("cannot %s: %v", action, err)
	}
}
