"""Replicas of the engine on several devices and machines.

`coordinator` decides which replicas a run has, and `dispatch` shares the requests among them. Each one is a
`replica.Replica`, in a process that we spawn, a rank that a launcher started, or an actor of a Ray cluster.
"""
