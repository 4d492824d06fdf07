// Package fsagent is a client for the fs-agent daemon. It needs only the standard library.
//
// Treat every error from Register as a reason not to run the command.
package fsagent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"time"
)

// DefaultSocket is where the daemon listens unless it is told otherwise.
const DefaultSocket = "/run/fs-agent/agent.sock"

const protocolVersion = 1

// Client makes each request on a connection of its own, so it is safe for concurrent use and
// outlives a restart of the daemon. The zero value uses DefaultSocket.
type Client struct {
	Socket string
	// Project is the one whose runs Tighten, Revoke and Release mean. It may be empty while no
	// two projects have a run of the same name.
	Project string
}

func (c Client) named(run string) map[string]any {
	params := map[string]any{"run": run}
	if c.Project != "" {
		params["project"] = c.Project
	}
	return params
}

// Error is a refusal by the daemon. Nothing has changed.
type Error struct {
	// Code is invalid, forbidden, not_found, conflict, unsafe, unsupported, limit or internal.
	Code    string `json:"code"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return "fs-agent: " + e.Message }

// Actor is who started a run.
type Actor struct {
	ID   string `json:"id"`
	Type string `json:"type,omitempty"`
}

// Context is what every event of a run says about it.
type Context struct {
	Run               string `json:"run"`
	Project           string `json:"project,omitempty"`
	Task              string `json:"task,omitempty"`
	Actor             *Actor `json:"actor,omitempty"`
	ExecutionIdentity string `json:"execution_identity,omitempty"`
	ParentEvent       string `json:"parent_event,omitempty"`
}

// Target is what a registration governs.
type Target struct{ value any }

// Container is a running Docker container, by name or id.
func Container(name string) Target { return Target{map[string]string{"container": name}} }

// Cgroup is a cgroup, by its path from the root of the tree.
func Cgroup(path string) Target { return Target{map[string]string{"cgroup": path}} }

// Pid is the cgroup of a process, by its number on the host.
func Pid(pid int) Target { return Target{map[string]int{"pid": pid}} }

// CgroupParent asks for a new cgroup to give to docker run --cgroup-parent.
func CgroupParent() Target { return Target{"cgroup_parent"} }

// MarshalJSON implements json.Marshaler.
func (t Target) MarshalJSON() ([]byte, error) { return json.Marshal(t.value) }

// Registration puts a target under a run's policy.
type Registration struct {
	Target Target `json:"target"`
	// Workspace is the folder as the target's processes see it; /workspace if empty.
	Workspace string `json:"workspace,omitempty"`
	// Policy is any value that encodes as a policy row or a snapshot.
	Policy          any     `json:"policy"`
	PolicyVersion   string  `json:"policy_version,omitempty"`
	Context         Context `json:"context"`
	Parent          string  `json:"parent,omitempty"`
	AllowGitHistory bool    `json:"allow_git_history,omitempty"`
}

// Registered is the answer to a registration.
type Registered struct {
	Run           string `json:"run"`
	Backend       string `json:"backend"`
	PolicyVersion string `json:"policy_version"`
	// Policy is the one in force, to be given to the launcher where that is needed.
	Policy       json.RawMessage `json:"policy"`
	Cgroup       string          `json:"cgroup"`
	CgroupParent string          `json:"cgroup_parent"`
}

// NeedsLauncher says whether every command must be started through the Landlock launcher.
func (r Registered) NeedsLauncher() bool { return r.Backend != "bpf" }

// Run is one of the runs that the daemon governs.
type Run struct {
	Context       Context   `json:"context"`
	Parent        string    `json:"parent"`
	State         string    `json:"state"`
	Backend       string    `json:"backend"`
	PolicyVersion string    `json:"policy_version"`
	Since         time.Time `json:"since"`
	Cgroups       []string  `json:"cgroups"`
}

// Register returns once the policy is in force, or says that the launcher is needed. It is safe
// to repeat.
func (c Client) Register(ctx context.Context, registration Registration) (Registered, error) {
	var answer Registered
	err := c.Call(ctx, "register", registration, &answer)
	return answer, err
}

// Tighten adds the layers of policy to a run and its descendants, and returns the new version.
func (c Client) Tighten(ctx context.Context, run string, policy any) (string, error) {
	var answer Registered
	params := c.named(run)
	params["policy"] = policy
	err := c.Call(ctx, "tighten", params, &answer)
	return answer.PolicyVersion, err
}

// Revoke refuses everything to a run and its descendants, and kills them.
func (c Client) Revoke(ctx context.Context, run string) error {
	return c.Call(ctx, "revoke", c.named(run), new(any))
}

// Release forgets a run. Remove its containers first: they are no longer confined.
func (c Client) Release(ctx context.Context, run string) error {
	return c.Call(ctx, "release", c.named(run), new(any))
}

// Runs lists the runs that the caller may know about.
func (c Client) Runs(ctx context.Context) ([]Run, error) {
	var answer []Run
	err := c.Call(ctx, "runs", nil, &answer)
	return answer, err
}

// Call makes any request and decodes its answer. A refusal is an *Error.
func (c Client) Call(ctx context.Context, op string, params, answer any) error {
	socket := c.Socket
	if socket == "" {
		socket = DefaultSocket
	}
	connection, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return fmt.Errorf("fs-agent: %w", err)
	}
	ctx, finish := context.WithCancel(ctx)
	defer finish()
	go func() {
		<-ctx.Done()
		connection.Close()
	}()

	request := map[string]any{"version": protocolVersion, "op": op, "params": params}
	if err := json.NewEncoder(connection).Encode(request); err != nil {
		return fmt.Errorf("fs-agent: sending %s: %w", op, err)
	}
	var reply struct {
		OK    json.RawMessage `json:"ok"`
		Error *Error          `json:"error"`
	}
	switch err := json.NewDecoder(connection).Decode(&reply); {
	case err != nil:
		return fmt.Errorf("fs-agent: awaiting the answer to %s: %w", op, err)
	case reply.Error != nil:
		return reply.Error
	case reply.OK == nil:
		return errors.New("fs-agent: the answer is neither ok nor an error")
	}
	return json.Unmarshal(reply.OK, answer)
}
